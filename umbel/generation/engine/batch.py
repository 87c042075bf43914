"""The decoding step. Its shapes are static and its state is on the device, so a graph can replay it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from umbel.generation.engine.choice import Chooser
from umbel.generation.engine.limits import Limits
from umbel.generation.engine.pages import BLANK, SCRAP
from umbel.generation.engine.rows import Row
from umbel.generation.engine.runner import Feed, Runner, Slots
from umbel.generation.engine.tables import chain_tables, padded
from umbel.kernels.paged_plain import Segments
from umbel.kernels.recurrent_slots import Pieces
from umbel.utils.tensors import index_tensor

_MOST_SEATS = 32  # a larger group is read in parts, or every group would be padded to its size


def groups_of(rows: Sequence[Row]) -> list[list[int]]:
    """The numbers of the rows that share each context."""
    groups = defaultdict(list)
    for number, row in enumerate(rows):
        groups[row.context[-1:]].append(number)
    return [group[at : at + _MOST_SEATS] for group in groups.values() for at in range(0, len(group), _MOST_SEATS)]


class Shape(NamedTuple):
    rows: int
    groups: int
    seats: int
    context_pages: int
    own_pages: int

    @classmethod
    def of(cls, rows: Sequence[Row], groups: list[list[int]]) -> "Shape":
        pages = max(len(row.context) for row in rows) or 1, max(len(row.own) for row in rows)
        return cls(len(rows), len(groups), max(map(len, groups)), *pages)

    def rounded(self, most_rows: int, least_pages: int) -> "Shape":
        rows, groups, seats, *pages = (1 << (size - 1).bit_length() for size in self)
        rows = min(max(rows, 16), self.rows + -self.rows % 64, most_rows)
        return Shape(rows, groups, seats, *(max(count, least_pages) for count in pages))

    def serves(self, needed: "Shape", rounded: "Shape") -> bool:
        """Whether it is large enough, and a smaller batch would not halve the rows."""
        return all(ours >= theirs for ours, theirs in zip(self, needed, strict=True)) and self.rows < 2 * rounded.rows


class Batch:
    """The host `load`s rows, lets `step` run up to `limits.steps` times, and `unload`s what they drew.

    A row that has ended, like a place that is empty, is idle: it stays where it is and reads no keys.

    Attributes:
        replay: Takes a step by a graph, once there is one.
    """

    def __init__(self, shape: Shape, runner: Runner, chooser: Chooser, limits: Limits) -> None:
        def zeros(*size: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=runner.device)

        def level(seats: Tensor, pages: int) -> Segments:
            return Segments(seats, zeros(len(seats), pages), zeros(len(seats), pages + 1))

        self.shape = shape
        self.replay: Callable[[], None] | None = None
        self._runner, self._chooser, self._page = runner, chooser, limits.page
        self._tokens, self._positions, self._left = (zeros(shape.rows) for _ in range(3))
        self._sources, self._slots, self._shifts = (zeros(shape.rows) for _ in range(3))
        self._pieces = Pieces([1] * shape.rows, runner.device) if limits.states else None
        self._shared = level(zeros(shape.groups, shape.seats), shape.context_pages)
        self._own = level(torch.arange(shape.rows, device=runner.device)[:, None], shape.own_pages)
        self._seen: Tensor | None = None
        self._stop_ids = index_tensor(chooser.sampling.stop_ids, runner.device)
        self._turn, self._turns = zeros(1), torch.arange(limits.steps, device=runner.device)
        self._drawn = zeros(shape.rows, limits.steps)
        self._uniform, self._logprobs = (zeros(shape.rows, limits.steps, dtype=torch.float32) for _ in range(2))

    def load(self, rows: Sequence[Row], groups: list[list[int]]) -> None:
        numbers = [
            (row.ids[-1], len(row.ids) - 1, row.left, row.start, row.source, row.slot, row.shift or 0) for row in rows
        ]
        table = np.pad(np.array(numbers), ((0, self.shape.rows - len(rows)), (0, 0)))
        tokens, positions, left, starts, sources, slots, shifts = table.T
        uniform = np.ones(self._uniform.shape, dtype=np.float32)
        for cells, row in zip(uniform, rows, strict=False):
            cells[: row.left] = row.uniform(len(cells))
        pages, bounds = chain_tables([rows[group[0]].context for group in groups], self._shared.pages.shape)
        for tensor, values in (
            (self._tokens, tokens),
            (self._positions, positions),
            (self._left, left),
            (self._sources, sources),
            (self._slots, slots),
            (self._shifts, shifts),
            (self._uniform, uniform),
            (self._shared.seats, padded(groups, self._shared.seats.shape, -1)),
            (self._shared.pages, pages),
            (self._shared.bounds, bounds),
            (
                self._own.pages,
                padded([[page.number for page in row.own] for row in rows], self._own.pages.shape, BLANK),
            ),
            (self._own.bounds, starts[:, None] + np.arange(self.shape.own_pages + 1) * self._page),
        ):
            tensor.copy_(torch.from_numpy(np.ascontiguousarray(values)), non_blocking=True)
        self._turn.zero_()
        if (seen := self._chooser.seen(rows)) is not None:
            self._seen = seen.new_zeros(self.shape.rows, seen.size(1)) if self._seen is None else self._seen
            self._seen[: len(rows)] = seen

    def step(self) -> None:
        is_live, offsets = self._left > 0, self._positions - self._own.bounds[:, 0]
        pages = self._own.pages.gather(1, offsets[:, None] // self._page)[:, 0]
        places = torch.where(is_live, pages, SCRAP) * self._page + offsets % self._page
        positions = torch.where(is_live, self._positions, -1)
        feed = Feed(self._tokens, positions, places, (self._shared, self._own), slots=self._next_slots(is_live))
        if self._runner.reader:
            feed = feed._replace(position_ids=(self._positions + self._shifts)[None])
        logits = self._runner.logits(feed)

        is_turn = self._turns == self._turn
        uniform = (self._uniform * is_turn).sum(1)
        tokens, logprobs = self._chooser(logits, uniform, self._seen, self._runner.kernels.compiler)
        self._drawn.copy_(torch.where(is_turn, tokens[:, None], self._drawn))
        self._logprobs.copy_(torch.where(is_turn, logprobs[:, None], self._logprobs))
        self._turn.add_(1)

        goes_on = (self._left > 1) & (tokens[:, None] != self._stop_ids).all(1)
        self._tokens.copy_(torch.where(goes_on, tokens, self._tokens))
        self._positions.add_(goes_on)
        self._left.sub_(1).mul_(goes_on)

    def unload(self, rows: Sequence[Row], steps: int) -> None:
        results = (each[:, :steps].tolist() for each in (self._drawn, self._logprobs))
        for row, tokens, logprobs in zip(rows, *results, strict=False):
            row.extend(tokens, logprobs, self._chooser.sampling.stop_ids)
            row.source = row.slot
        if self._seen is not None:
            for row, seen in zip(rows, self._seen.clone(), strict=False):
                row.seen = seen

    def _next_slots(self, is_live: Tensor) -> Slots | None:
        """A row's first step reads the state that its group shares, and later ones its own."""
        if self._pieces is None:
            return None
        sources = torch.where(is_live, self._sources, BLANK)
        self._sources.copy_(self._slots)
        return Slots(self._pieces, sources, torch.where(is_live, self._slots, SCRAP))
