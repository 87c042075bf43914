"""The scheduler, which decides which rows run and which wait. It handles only pages and ids, not tensors."""

from collections import deque
from itertools import groupby, islice, takewhile
from typing import NamedTuple

from umbel.generation.engine.limits import Limits
from umbel.generation.engine.pages import BLANK, Chain, Pages, length_of, shared_length
from umbel.generation.engine.rows import Row
from umbel.generation.engine.states import States
from umbel.types import Images

_STATES_TO_ADMIT = 3  # one for the row, one for its prompt, and one for a shared prefix
_PROMPTS_AHEAD = 3


class Prefill(NamedTuple):
    """A prefill that computes `ids[start:]` into the last pages of `chain`. Each of `rows` then samples a token.

    A recurrent model starts from the state in slot `source`, and writes its final state to slot `target`.
    """

    ids: list[int]
    start: int
    chain: Chain
    rows: list[Row]
    images: Images = ()
    source: int = BLANK
    target: int = BLANK


class Scheduler:
    """A first-come, first-served scheduler. The oldest row is never preempted, so every row finishes.

    Attributes:
        preemptions: The number of times that a row has been preempted because the KV cache was full.
        released: If `lists_released` is set, each row that has left the batch, with the pages that held its tokens.
    """

    def __init__(self, limits: Limits, lists_released: bool = False) -> None:
        self._limits, self._lists_released = limits, lists_released
        self.released: list[tuple[Row, Chain]] = []
        self.pages = Pages(limits.page, limits.pages)
        self.states = States(limits.states) if limits.states else None
        self.waiting: deque[Row] = deque()
        self.running: list[Row] = []
        self.preemptions = 0

    def make_room(self, steps: int) -> None:
        """Allocate pages for each running row's next steps. If the KV cache is full, preempt the newest rows."""
        for row in self.running:  # preemption shortens the list, but only after `row`
            while self._lacks_pages(row, steps):
                if self.pages.available > 0 or len(self.running) == 1:
                    row.own.append(self.pages.take())
                    continue
                self.preemptions += 1
                if self._preempt_newest() is row:
                    return

    def offer_room(self, tokens: int) -> None:
        """Allocate pages for each running row's next `tokens` tokens, without preempting any row."""
        for row in self.running:
            while self._lacks_pages(row, tokens) and self.pages.available > 0:
                row.own.append(self.pages.take())

    def admit(self) -> list[Prefill]:
        """Move waiting rows into the batch while there is room. Return their prefills, which must run in order."""
        prefills: list[Prefill] = []
        states = self.states
        if states:
            states.begin_round()
        # Reserve a page for each row that may need another, or a newly admitted row would soon be preempted.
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
        """Remove and return the finished rows. Their pages stay cached."""
        done = [row for row in self.running if row.is_done]
        self.running = [row for row in self.running if not row.is_done]
        for row in done:
            self._release(row)
        if also_waiting:
            done += [row for row in self.waiting if row.is_done]
            self.waiting = deque(row for row in self.waiting if not row.is_done)
        return done

    def preempt_all(self) -> None:
        while self.running:
            self._preempt_newest()

    def max_pages_needed(self) -> int:
        """Return an upper bound on the number of pages that the running and waiting rows can need."""
        waiting = sum(self.pages.needed_for(len(row.ids) + row.left) + 2 for row in self.waiting)
        return self.pages.count + waiting + sum(self.pages.needed_for(row.left) for row in self.running)

    def _cached(self, row: Row) -> Chain:
        """Return the longest cached prefix that the row can continue from. A prefix never ends inside an image."""
        can_end = self.states.is_kept if self.states else None
        chain = self.pages.longest(row.ids[:-1], can_end)
        if (length := row.before_image(length_of(chain))) < length_of(chain):
            return self.pages.longest(row.ids[:length], can_end)
        return chain

    def _prefill_stops(self, row: Row, cached: int) -> list[int]:
        # A decoding step can compute the last prompt token, but would repeat that work for each row of a new group.
        opens_group = not row.logprobs and len(self.waiting) > 1 and self.waiting[1].ids == row.ids
        if (missing := len(row.ids) - cached) <= (0 if opens_group else 1):
            return []
        if not self.states or missing <= self.pages.size:
            return [len(row.ids)]
        # Keep a state where other prompts diverge from this one, so that they need not recompute the shared prefix.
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
        """Return the rows at the head of the queue with these ids. All sample from one prefill, admitted or not."""
        return list(takewhile(lambda row: row.ids == ids, self.waiting))

    def _lacks_pages(self, row: Row, steps: int) -> bool:
        return row.own_tokens_after(steps) > len(row.own) * self.pages.size

    def _preempt_newest(self) -> Row:
        self.waiting.appendleft(newest := self.running.pop())
        self._release(newest)
        return newest

    def _release(self, row: Row) -> None:
        chain = self.pages.publish(row.context, row.own, row.ids[row.start : -1])
        if self.states and len(chain) > len(row.context):
            self.states.keep(row.slot, chain)
        elif self.states:
            self.states.free(row.slot)
        if self._lists_released:
            self.released.append((row, chain))
        self.pages.release(chain)
        row.context, row.start, row.own, row.seen = (), 0, [], None
