"""Which tokens each page of the cache holds. Pages form a prefix tree, so a start that is cached is found again."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

BLANK, SCRAP = 0, 1  # two pages that hold no tokens: tables are padded with one, and idle rows write to the other


@dataclass(eq=False)
class Page:
    """Its `children` are keyed by how many of its tokens they continue, and by their own first token."""

    number: int
    ids: list[int] = field(default_factory=list)
    children: dict[tuple[int, int], list["Page"]] = field(default_factory=dict)
    siblings: list["Page"] = field(default_factory=list)
    users: int = 1


class Part(NamedTuple):
    """The first tokens of a page. A sequence may branch off anywhere, so no page is ever copied."""

    page: Page
    tokens: int


Chain: TypeAlias = tuple[Part, ...]


def length_of(chain: Chain) -> int:
    return sum(part.tokens for part in chain)


class Pages:
    """A page that nobody holds stays cached until its number is needed, the longest unused first.

    Attributes:
        count: How many numbers have been given out, which the cache's tensors must have room for.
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
        """An empty page, which the caller holds. If none is available, it lies beyond the limit."""
        if self._free:
            return Page(self._free.pop())
        if self.count >= self.limit and self._unused:
            page, _ = self._unused.popitem(last=False)
            page.siblings.remove(page)
            return Page(page.number)
        self.count += 1
        return Page(self.count - 1)

    def longest(self, ids: list[int], can_end: Callable[[Part], bool] | None = None) -> Chain:
        """The cached pages that hold the most of the start of `ids`, of the chains whose last part `can_end` one."""
        best: tuple[int, Chain] = (0, ())
        trails = [best]
        while trails:  # it forks only where rows happened to sample the same tokens
            done, chain = trail = trails.pop()
            if done > best[0] and (can_end is None or can_end(chain[-1])):
                best = trail
            if done < len(ids):
                page, tokens = chain[-1] if chain else self._root
                for child in page.children.get((tokens, ids[done]), ()):
                    shared = shared_length(child.ids, ids[done : done + len(child.ids)])
                    # A prompt's last token is computed again for its logits, so a branch may begin within the match.
                    earlier = {at for at, first in child.children if at < shared and first == child.ids[at]}
                    trails += [(done + at, (*chain, Part(child, at))) for at in (*earlier, shared)]
        return best[1]

    def publish(self, chain: Chain, pages: Sequence[Page], ids: list[int]) -> Chain:
        """Record that `pages` hold `ids`, which continue `chain`. Pages that are left empty are given up."""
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
    if first == second:
        return len(first)
    differing = (place for place, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))
