"""Which rows run and which wait. It deals in pages and ids alone, and touches no device."""

from collections import deque
from itertools import takewhile
from typing import NamedTuple

from umbel.generation.engine.limits import Limits
from umbel.generation.engine.pages import Chain, Pages, length_of
from umbel.generation.engine.rows import Row


class Prefill(NamedTuple):
    """`ids[start:]` are to be computed into the last pages of `chain`, and then each of `rows` draws a token."""

    ids: list[int]
    start: int
    chain: Chain
    rows: list[Row]


class Scheduler:
    """First come, first served. The oldest row always advances, so every row ends."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.pages = Pages(limits.page, limits.pages)
        self.waiting: deque[Row] = deque()
        self.running: list[Row] = []

    def make_room(self, steps: int) -> None:
        """Give each running row the pages for its next steps. If the cache is full, the youngest go back to wait."""
        for row in self.running:  # it may get shorter, but only behind `row`
            while self._lacks_pages(row, steps):
                if self.pages.available > 0 or len(self.running) == 1:
                    row.own.append(self.pages.take())
                    continue
                if self._send_back() is row:
                    return

    def admit(self) -> list[Prefill]:
        """Move waiting rows into the free places. What the cache lacks of them must be computed, in this order."""
        prefills: list[Prefill] = []
        # A page is set aside for each row that may want another, or a newcomer would soon be sent back.
        spare = sum(self._lacks_pages(row, row.left) for row in self.running) if self.waiting else 0
        while self.waiting and len(self.running) < self._limits.rows:
            row = self.waiting[0]
            is_sibling = bool(prefills) and row in prefills[-1].rows
            chain = self.pages.hold(prefills[-1].chain if is_sibling else self.pages.longest(row.ids[:-1]))
            missing = len(row.ids) - (cached := length_of(chain))
            # A step can compute the last token, but would do so once for each row of a new group.
            opens_group = not row.logprobs and len(self.waiting) > 1 and self.waiting[1].ids == row.ids
            new_pages = self.pages.needed_for(missing) if missing > 1 or opens_group else 0
            spare += row.left > self.pages.size
            if self.running and self.pages.available < new_pages + 1 + spare:
                self.pages.release(chain)
                break
            if new_pages:
                chain = self.pages.publish(chain, [self.pages.take() for _ in range(new_pages)], row.ids[cached:])
                prefills.append(Prefill([*row.ids], cached, chain, self._first_in_line(row.ids)))
            row.context, row.start, row.own = chain, length_of(chain), [self.pages.take()]
            self.running.append(self.waiting.popleft())
        return prefills

    def retire(self, also_waiting: bool) -> list[Row]:
        """Take out the rows that are done. Their pages stay cached."""
        done = [row for row in self.running if row.is_done]
        self.running = [row for row in self.running if not row.is_done]
        for row in done:
            self._leave(row)
        if also_waiting:
            done += [row for row in self.waiting if row.is_done]
            self.waiting = deque(row for row in self.waiting if not row.is_done)
        return done

    def send_back_all(self) -> None:
        while self.running:
            self._send_back()

    def most_pages(self) -> int:
        """No more than this many are needed for the rows that are here."""
        waiting = sum(self.pages.needed_for(len(row.ids) + row.left) + 1 for row in self.waiting)
        return self.pages.count + waiting + sum(self.pages.needed_for(row.left) for row in self.running)

    def _first_in_line(self, ids: list[int]) -> list[Row]:
        """With or without a place, they draw from one prefill's logits."""
        return list(takewhile(lambda row: row.ids == ids, self.waiting))

    def _lacks_pages(self, row: Row, steps: int) -> bool:
        return row.own_tokens_after(steps) > len(row.own) * self.pages.size

    def _send_back(self) -> Row:
        self.waiting.appendleft(youngest := self.running.pop())
        self._leave(youngest)
        return youngest

    def _leave(self, row: Row) -> None:
        self.pages.release(self.pages.publish(row.context, row.own, row.ids[row.start : -1]))
        row.context, row.start, row.own, row.seen = (), 0, [], None
