"""The allocator of recurrent state slots: one for each running row, and cached ones that later requests can reuse."""

from collections import OrderedDict

from umbel.generation.engine.pages import BLANK, Chain, Page, Part


class States:
    """The allocator of recurrent state slots.

    A recurrent state summarizes all earlier tokens, so a cached prefix can be reused only if a state was kept at its
    end. As with pages, slot `BLANK` stays zero and idle rows write to slot `SCRAP`.

    Attributes:
        count: The number of slots allocated so far. The state tensors must have room for that many slots.
    """

    def __init__(self, limit: int) -> None:
        self.limit, self.count = limit + 2, 2
        self._free: list[int] = []
        self._kept: OrderedDict[Page, int] = OrderedDict()
        self._needed: set[Page] = set()

    @property
    def available(self) -> int:
        return self.limit - self.count + len(self._free) + len(self._kept) - len(self._needed)

    def is_kept(self, part: Part) -> bool:
        return part.tokens == len(part.page.ids) and part.page in self._kept

    def after(self, chain: Chain) -> int:
        """Return the slot of the recurrent state after `chain`'s pages, which is not evicted until `begin_round`."""
        if not chain:
            return BLANK
        self._kept.move_to_end(page := chain[-1].page)
        self._needed.add(page)
        return self._kept[page]

    def begin_round(self) -> None:
        self._needed.clear()

    def take(self) -> int:
        """Allocate a slot. If none is available, the new slot exceeds the limit."""
        if self._free:
            return self._free.pop()
        if self.count >= self.limit and len(self._kept) > len(self._needed):
            return self._kept.pop(next(page for page in self._kept if page not in self._needed))
        self.count += 1
        return self.count - 1

    def keep(self, slot: int, chain: Chain) -> None:
        self._kept[chain[-1].page] = slot

    def free(self, slot: int) -> None:
        self._free.append(slot)
