"""The decoding step. It has static shapes and keeps its state on the device, so that a CUDA graph can replay it."""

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
from umbel.generation.engine.runner import ForwardInputs, Runner, Slots
from umbel.generation.engine.tables import chain_tables, padded
from umbel.kernels.paged_plain import Segments
from umbel.kernels.recurrent_slots import Pieces
from umbel.utils.tensors import index_tensor

_MAX_GROUP_ROWS = 32  # a larger group is split, so that the others need not be padded to its size


def groups_of(rows: Sequence[Row]) -> list[list[int]]:
    """Group the indices of the rows by the cached prefix that they share."""
    groups = defaultdict(list)
    for number, row in enumerate(rows):
        groups[row.context[-1:]].append(number)
    return [
        group[at : at + _MAX_GROUP_ROWS] for group in groups.values() for at in range(0, len(group), _MAX_GROUP_ROWS)
    ]


class Shape(NamedTuple):
    """The sizes of a batch's buffers.

    Attributes:
        seats: The number of rows in the largest group.
        context_pages: The most pages in a group's shared prefix.
        own_pages: The most pages that a row has after its shared prefix.
    """

    rows: int
    groups: int
    seats: int
    context_pages: int
    own_pages: int

    @classmethod
    def of(cls, rows: Sequence[Row], groups: list[list[int]]) -> "Shape":
        pages = max(len(row.context) for row in rows) or 1, max(len(row.own) for row in rows)
        return cls(len(rows), len(groups), max(map(len, groups)), *pages)

    def rounded(self, max_rows: int, min_pages: int) -> "Shape":
        rows, groups, seats, *pages = (1 << (size - 1).bit_length() for size in self)
        rows = min(max(rows, 16), self.rows + -self.rows % 64, max_rows)
        return Shape(rows, groups, seats, *(max(count, min_pages) for count in pages))

    def serves(self, needed: "Shape", rounded: "Shape") -> bool:
        """Return whether this shape holds `needed` and has fewer than twice as many rows as `rounded`."""
        return all(ours >= theirs for ours, theirs in zip(self, needed, strict=True)) and self.rows < 2 * rounded.rows


class Batch:
    """The device buffers for decoding a batch of one shape.

    The host calls `load` with the rows, runs `step` up to `limits.steps` times, and calls `unload` to read the new
    tokens. Finished rows and padding rows are idle: they do not advance, and they read nothing from the KV cache.

    Attributes:
        replay: Runs a step by replaying its CUDA graph. It is None until the graph has been captured.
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
        self._step_index, self._step_indices = zeros(1), torch.arange(limits.steps, device=runner.device)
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
        self._step_index.zero_()
        if (seen := self._chooser.seen(rows)) is not None:
            self._seen = seen.new_zeros(self.shape.rows, seen.size(1)) if self._seen is None else self._seen
            self._seen[: len(rows)] = seen

    def step(self) -> None:
        is_live, offsets = self._left > 0, self._positions - self._own.bounds[:, 0]
        pages = self._own.pages.gather(1, offsets[:, None] // self._page)[:, 0]
        places = torch.where(is_live, pages, SCRAP) * self._page + offsets % self._page
        positions = torch.where(is_live, self._positions, -1)
        inputs = ForwardInputs(
            self._tokens, positions, places, (self._shared, self._own), slots=self._next_slots(is_live)
        )
        if self._runner.reader:
            inputs = inputs._replace(position_ids=(self._positions + self._shifts)[None])
        logits = self._runner.logits(inputs)

        is_current_step = self._step_indices == self._step_index
        uniform = (self._uniform * is_current_step).sum(1)
        tokens, logprobs = self._chooser(logits, uniform, self._seen, self._runner.kernels.compiler)
        self._drawn.copy_(torch.where(is_current_step, tokens[:, None], self._drawn))
        self._logprobs.copy_(torch.where(is_current_step, logprobs[:, None], self._logprobs))
        self._step_index.add_(1)

        continues = (self._left > 1) & (tokens[:, None] != self._stop_ids).all(1)
        self._tokens.copy_(torch.where(continues, tokens, self._tokens))
        self._positions.add_(continues)
        self._left.sub_(1).mul_(continues)

    def unload(self, rows: Sequence[Row], steps: int) -> None:
        results = (each[:, :steps].tolist() for each in (self._drawn, self._logprobs))
        for row, tokens, logprobs in zip(rows, *results, strict=False):
            row.extend(tokens, logprobs, self._chooser.sampling.stop_ids)
            row.source = row.slot
        if self._seen is not None:
            for row, seen in zip(rows, self._seen.clone(), strict=False):
                row.seen = seen

    def _next_slots(self, is_live: Tensor) -> Slots | None:
        """Return the recurrent state slots for this step. A row reads its group's state first, and then its own."""
        if self._pieces is None:
            return None
        sources = torch.where(is_live, self._sources, BLANK)
        self._sources.copy_(self._slots)
        return Slots(self._pieces, sources, torch.where(is_live, self._slots, SCRAP))
