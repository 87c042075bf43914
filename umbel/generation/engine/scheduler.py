"""Which rows run and which wait. It deals in pages and ids alone, and touches no device."""

from collections import deque
from itertools import groupby, islice, takewhile
from typing import NamedTuple

from umbel.generation.engine.limits import Limits
from umbel.generation.engine.pages import BLANK, Chain, Pages, length_of, shared_length
from umbel.generation.engine.rows import Row
from umbel.generation.engine.states import States
from umbel.types import Images

_STATES_TO_ADMIT = 3  # its own, its prompt's, and that of a start which it shares
_PROMPTS_AHEAD = 3


class Prefill(NamedTuple):
    """`ids[start:]` are to be computed into the last pages of `chain`, and then each of `rows` draws a token.

    A recurrent model goes on from the state in the slot `source`, and leaves its last in `target`.
    """

    ids: list[int]
    start: int
    chain: Chain
    rows: list[Row]
    images: Images = ()
    source: int = BLANK
    target: int = BLANK


class Scheduler:
    """First come, first served. The oldest row always advances, so every row ends.

    Attributes:
        preemptions: How often a row has had to give up its pages because the KV cache was full.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.pages = Pages(limits.page, limits.pages)
        self.states = States(limits.states) if limits.states else None
        self.waiting: deque[Row] = deque()
        self.running: list[Row] = []
        self.preemptions = 0

    def make_room(self, steps: int) -> None:
        """Give each running row the pages for its next steps. If the cache is full, the youngest go back to wait."""
        for row in self.running:  # it may get shorter, but only behind `row`
            while self._lacks_pages(row, steps):
                if self.pages.available > 0 or len(self.running) == 1:
                    row.own.append(self.pages.take())
                    continue
                self.preemptions += 1
                if self._send_back() is row:
                    return

    def admit(self) -> list[Prefill]:
        """Move waiting rows into the free places. What the cache lacks of them must be computed, in this order."""
        prefills: list[Prefill] = []
        states = self.states
        if states:
            states.begin_round()
        # A page is set aside for each row that may want another, or a newcomer would soon be sent back.
        spare = sum(self._lacks_pages(row, row.left) for row in self.running) if self.waiting else 0
        while self.waiting and len(self.running) < self._limits.rows:
            row = self.waiting[0]
            is_sibling = bool(prefills) and row in prefills[-1].rows
            chain = self.pages.hold(prefills[-1].chain if is_sibling else self._cached(row))
            row.source = states.after(chain) if states else BLANK
            stops = self._prefill_stops(row, length_of(chain))
            new_pages = self.pages.needed_for(len(row.ids) - length_of(chain)) + len(stops) - 1 if stops else 0
            spare += row.left > self.pages.size
            lacks_states = states and states.available < (_STATES_TO_ADMIT if stops else 1)
            if self.running and (self.pages.available < new_pages + 1 + spare or lacks_states):
                self.pages.release(chain)
                break
            for stop in stops:
                prefills.append(self._prefill(row, chain, stop))
                chain, row.source = prefills[-1].chain, prefills[-1].target
            row.context, row.start, row.own = chain, length_of(chain), [self.pages.take()]
            row.slot = states.take() if states else BLANK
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
        waiting = sum(self.pages.needed_for(len(row.ids) + row.left) + 2 for row in self.waiting)
        return self.pages.count + waiting + sum(self.pages.needed_for(row.left) for row in self.running)

    def _cached(self, row: Row) -> Chain:
        """The most of its start that it can go on from. An image is computed whole or not at all."""
        can_end = self.states.is_kept if self.states else None
        chain = self.pages.longest(row.ids[:-1], can_end)
        if (length := row.before_image(length_of(chain))) < length_of(chain):
            return self.pages.longest(row.ids[:length], can_end)
        return chain

    def _prefill_stops(self, row: Row, cached: int) -> list[int]:
        # A step can compute the last token, but would do so once for each row of a new group.
        opens_group = not row.logprobs and len(self.waiting) > 1 and self.waiting[1].ids == row.ids
        if (missing := len(row.ids) - cached) <= (0 if opens_group else 1):
            return []
        if not self.states or missing <= self.pages.size:
            return [len(row.ids)]
        # A state is kept where other prompts part from this one, so that they need not compute that start again.
        ahead = islice((ids for ids, _ in groupby(each.ids for each in self.waiting)), 1, 1 + _PROMPTS_AHEAD)
        shared = [length_of(self.pages.longest(row.ids[:-1])), *(shared_length(row.ids, ids) for ids in ahead)]
        forks = [length for length in map(row.before_image, shared) if cached + self.pages.size <= length]
        return sorted({min(forks, default=len(row.ids)), len(row.ids)})

    def _prefill(self, row: Row, chain: Chain, stop: int) -> Prefill:
        start, slot = length_of(chain), BLANK
        pages = [self.pages.take() for _ in range(self.pages.needed_for(stop - start))]
        chain = self.pages.publish(chain, pages, row.ids[start:stop])
        if self.states:
            self.states.keep(self.states.take(), chain)
            slot = self.states.after(chain)
        rows = self._first_in_line(row.ids) if stop == len(row.ids) else []
        images = tuple(span for span in row.images if span.stop <= stop)
        return Prefill(row.ids[:stop], start, chain, rows, images, row.source, slot)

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
        chain = self.pages.publish(row.context, row.own, row.ids[row.start : -1])
        if self.states and len(chain) > len(row.context):
            self.states.keep(row.slot, chain)
        elif self.states:
            self.states.give_up(row.slot)
        self.pages.release(chain)
        row.context, row.start, row.own, row.seen = (), 0, [], None
