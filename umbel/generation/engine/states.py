"""The slots that hold a recurrent model's states: one for each running row, and those kept to go on from."""

from collections import OrderedDict

from umbel.generation.engine.pages import BLANK, Chain, Page, Part


class States:
    """A state sums up all tokens so far, so cached pages are of use only up to one at whose end a state was kept.

    As with pages, slot `BLANK` stays zero and idle rows write to `SCRAP`.

    Attributes:
        count: How many numbers have been given out, which the cache's tensors must have room for.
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
        """The slot to go on from. It is not given to another before the next `begin_round`."""
        if not chain:
            return BLANK
        self._kept.move_to_end(page := chain[-1].page)
        self._needed.add(page)
        return self._kept[page]

    def begin_round(self) -> None:
        self._needed.clear()

    def take(self) -> int:
        """If none is available, it lies beyond the limit."""
        if self._free:
            return self._free.pop()
        if self.count >= self.limit and len(self._kept) > len(self._needed):
            return self._kept.pop(next(page for page in self._kept if page not in self._needed))
        self.count += 1
        return self.count - 1

    def keep(self, slot: int, chain: Chain) -> None:
        self._kept[chain[-1].page] = slot

    def give_up(self, slot: int) -> None:
        self._free.append(slot)
