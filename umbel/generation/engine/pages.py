"""The page allocator of the KV cache. Pages form a prefix tree, so that a request can reuse any cached prefix."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

# Two reserved pages hold no tokens. Page tables are padded with BLANK, and idle rows write to SCRAP.
BLANK, SCRAP = 0, 1


@dataclass(eq=False)
class Page:
    """One page of the KV cache.

    Attributes:
        children: The pages that continue this one. The key is the number of this page's tokens that precede the child,
            and the child's first token.
        siblings: The list in the parent's `children` that contains this page.
        users: The reference count.
    """

    number: int
    ids: list[int] = field(default_factory=list)
    children: dict[tuple[int, int], list["Page"]] = field(default_factory=dict)
    siblings: list["Page"] = field(default_factory=list)
    users: int = 1


class Part(NamedTuple):
    """The first `tokens` tokens of a page. A sequence may branch off in mid-page, so no page is ever copied."""

    page: Page
    tokens: int


Chain: TypeAlias = tuple[Part, ...]


def length_of(chain: Chain) -> int:
    return sum(part.tokens for part in chain)


class Pages:
    """The page allocator. Unreferenced pages stay cached until space is needed, and are evicted in LRU order.

    Attributes:
        count: The number of page numbers allocated so far. The KV cache tensors must have room for that many pages.
    """

    def __init__(self, size: int, limit: int) -> None:
        self.size, self.limit = size, limit + 2
        self.count = 2
        self._root = Part(Page(BLANK), 0)
        self._free: list[int] = []
        self._unused: OrderedDict[Page, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.limit - self.count + len(self._free) + len(self._unused)

    def needed_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def take(self) -> Page:
        """Allocate an empty page for the caller. If none is available, the new page exceeds the limit."""
        if self._free:
            return Page(self._free.pop())
        if self.count >= self.limit and self._unused:
            page, _ = self._unused.popitem(last=False)
            page.siblings.remove(page)
            return Page(page.number)
        self.count += 1
        return Page(self.count - 1)

    def longest(self, ids: list[int], can_end: Callable[[Part], bool] | None = None) -> Chain:
        """Return the chain of pages that holds the longest cached prefix of `ids`.

        If `can_end` is given, only chains whose last part satisfies it are considered.
        """
        best: tuple[int, Chain] = (0, ())
        trails = [best]
        while trails:  # the search forks only where rows happened to sample the same tokens
            done, chain = trail = trails.pop()
            if done > best[0] and (can_end is None or can_end(chain[-1])):
                best = trail
            if done < len(ids):
                page, tokens = chain[-1] if chain else self._root
                for child in page.children.get((tokens, ids[done]), ()):
                    shared = shared_length(child.ids, ids[done : done + len(child.ids)])
                    # A prompt's last token is recomputed to get its logits, so a child may branch off inside the
                    # matching tokens.
                    earlier = {at for at, first in child.children if at < shared and first == child.ids[at]}
                    trails += [(done + at, (*chain, Part(child, at))) for at in (*earlier, shared)]
        return best[1]

    def publish(self, chain: Chain, pages: Sequence[Page], ids: list[int]) -> Chain:
        """Add `pages` to the prefix tree as holding `ids` after `chain`, and return the longer chain.

        Pages that get no tokens are freed.
        """
        parts = [self._root, *chain]
        for number, page in enumerate(pages):
            page.ids = ids[number * self.size : (number + 1) * self.size]
            if page.ids:
                page.siblings = parts[-1].page.children.setdefault((parts[-1].tokens, page.ids[0]), [])
                page.siblings.append(page)
                parts.append(Part(page, len(page.ids)))
            else:
                self._free.append(page.number)
        return tuple(parts[1:])

    def hold(self, chain: Chain) -> Chain:
        for page, _ in chain:
            page.users += 1
            self._unused.pop(page, None)
        return chain

    def release(self, chain: Chain) -> None:
        for page, _ in reversed(chain):  # so that a page is evicted only after its children
            page.users -= 1
            if not page.users:
                self._unused[page] = None


def shared_length(first: list[int], second: list[int]) -> int:
    """Return the length of the longest common prefix. Unlike `umbel.tree.shared_length`, this takes lists."""
    if first == second:
        return len(first)
    differing = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
