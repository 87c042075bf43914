"""The decoding step. It has static shapes and keeps its state on the device, so that a CUDA graph can replay it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from umbel.generation.engine.choice import Chooser
from umbel.generation.engine.drafts import CONTEXT, Drafter, shifted
from umbel.generation.engine.limits import Limits
from umbel.generation.engine.pages import BLANK, SCRAP
from umbel.generation.engine.rows import Row
from umbel.generation.engine.runner import ForwardInputs, Runner, Slots
from umbel.generation.engine.tables import chain_tables, padded
from umbel.generation.grammar import Matcher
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


def padded_rows(rows: int, max_rows: int) -> int:
    return min(max(1 << (rows - 1).bit_length(), 16), rows + -rows % 64, max_rows)


class Shape(NamedTuple):
    """The sizes of a batch's buffers.

    Attributes:
        seats: The number of rows in the largest group.
        context_pages: The most pages in a group's shared prefix.
        own_pages: The most pages that a row has after its shared prefix.
        drafts: The number of draft tokens that each row feeds in a step, after its last token.
        has_grammars: Whether any row follows a grammar. Such a batch has no drafts.
    """

    rows: int
    groups: int
    seats: int
    context_pages: int
    own_pages: int
    drafts: int = 0
    has_grammars: bool = False

    @classmethod
    def of(cls, rows: Sequence[Row], groups: list[list[int]], drafts: int) -> "Shape":
        pages = max(len(row.context) for row in rows) or 1, max(len(row.own) for row in rows)
        return cls(len(rows), len(groups), max(map(len, groups)), *pages, drafts, any(row.matcher for row in rows))

    @property
    def kind(self) -> tuple[int, bool]:
        """The fields that change what a step computes, and not only how much it can hold."""
        return self.drafts, self.has_grammars

    def rounded(self, max_rows: int, min_pages: int) -> "Shape":
        groups, seats, context, own = (1 << (size - 1).bit_length() for size in self[1:5])
        pages = max(context, min_pages), max(own, min_pages)
        return Shape(padded_rows(self.rows, max_rows), groups, seats, *pages, *self.kind)

    def serves(self, needed: "Shape", rounded: "Shape") -> bool:
        """Return whether this shape holds `needed` and has fewer than twice as many rows as `rounded`."""
        holds = all(ours >= theirs for ours, theirs in zip(self, needed, strict=True))
        return holds and self.kind == needed.kind and self.rows < 2 * rounded.rows


class Batch:
    """The device buffers for decoding a batch of one shape.

    The host calls `load` with the rows, runs `step` up to `limits.steps` times, and calls `unload` to read the new
    tokens. Finished rows and padding rows are idle: they do not advance, and they read nothing from the KV cache.

    With drafts, a step feeds each row's last token and its drafts, and samples at every one of these positions. The row
    keeps the sampled tokens up to the first that differs from the next draft. The random number of a token depends
    only on its position, so the row gets the same tokens as without drafts. The KV cache entries of rejected
    drafts come after the row's position, so nothing reads them before later tokens overwrite them.

    Attributes:
        replay: Runs a step by replaying its CUDA graph. It is None until the graph has been captured.
    """

    def __init__(self, shape: Shape, runner: Runner, chooser: Chooser, limits: Limits, drafter: Drafter) -> None:
        def zeros(*size: int, dtype: torch.dtype = torch.long) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=runner.device)

        def level(seats: Tensor, pages: int) -> Segments:
            return Segments(seats, zeros(len(seats), pages), zeros(len(seats), pages + 1))

        self.shape = shape
        self.replay: Callable[[], None] | None = None
        self._runner, self._chooser, self._drafter, self._page = runner, chooser, drafter, limits.page
        width = 1 + shape.drafts
        self._tokens, self._positions, self._left, self._count = (zeros(shape.rows) for _ in range(4))
        self._sources, self._slots, self._shifts = (zeros(shape.rows) for _ in range(3))
        self._pieces = Pieces([1] * shape.rows, runner.device) if limits.states else None
        self._shared = level(zeros(shape.groups, shape.seats * width), shape.context_pages)
        self._own = level(torch.arange(shape.rows * width, device=runner.device).view(-1, width), shape.own_pages)
        self._context, self._ahead = zeros(shape.rows, 1 + CONTEXT), torch.arange(width, device=runner.device)
        self._seen: Tensor | None = None
        self._allowed = zeros(shape.rows, chooser.mask_bytes, dtype=torch.uint8) if shape.has_grammars else None
        self._stop_ids = index_tensor(chooser.sampling.stop_ids, runner.device)
        # There is room for one more step, so that a capture after the last step stays within bounds.
        self._kept, self._drawn = zeros(shape.rows, width), zeros(shape.rows, (limits.steps + 1) * width)
        self._uniform, self._logprobs = (zeros(*self._drawn.shape, dtype=torch.float32) for _ in range(2))
        self._top = zeros(*self._drawn.shape, 2, chooser.sampling.top_logprobs, dtype=torch.float32)

    def load(self, rows: Sequence[Row], groups: list[list[int]]) -> None:
        numbers = [
            (row.ids[-1], len(row.ids) - 1, self._room(row), row.start, row.source, row.slot, row.shift or 0)
            for row in rows
        ]
        table = np.pad(np.array(numbers), ((0, self.shape.rows - len(rows)), (0, 0)))
        tokens, positions, left, starts, sources, slots, shifts = table.T
        uniform = np.ones(self._uniform.shape, dtype=np.float32)
        for cells, row in zip(uniform, rows, strict=False):
            cells[: row.left] = row.uniform(len(cells))
        pages, bounds = chain_tables([rows[group[0]].context for group in groups], self._shared.pages.shape)
        width = len(self._ahead)
        seats = [[number * width + ahead for number in group for ahead in range(width)] for group in groups]
        contexts = [(self._context[: len(rows)], self._drafter.load(rows))] if self.shape.drafts else []
        for tensor, values in (
            *contexts,
            (self._tokens, tokens),
            (self._positions, positions),
            (self._left, left),
            (self._sources, sources),
            (self._slots, slots),
            (self._shifts, shifts),
            (self._uniform, uniform),
            (self._shared.seats, padded(seats, self._shared.seats.shape, -1)),
            (self._shared.pages, pages),
            (self._shared.bounds, bounds),
            (
                self._own.pages,
                padded([[page.number for page in row.own] for row in rows], self._own.pages.shape, BLANK),
            ),
            (self._own.bounds, starts[:, None] + np.arange(self.shape.own_pages + 1) * self._page),
        ):
            tensor.copy_(torch.from_numpy(np.ascontiguousarray(values)), non_blocking=True)
        self._kept.zero_()
        self._count.zero_()
        if (seen := self._chooser.seen(rows)) is not None:
            self._seen = seen.new_zeros(self.shape.rows, seen.size(1)) if self._seen is None else self._seen
            self._seen[: len(rows)] = seen
        if self._allowed is not None:
            self._load_masks([row.matcher_after() for row in rows])

    def follow_grammars(self, rows: Sequence[Row]) -> None:
        """Load the masks for the next step. They depend on the last step's tokens, so this takes a host sync."""
        state = torch.cat([self._left[:, None], self._count[:, None], self._drawn], dim=1)[: len(rows)].tolist()
        pending = (drawn[:count] if left else None for left, count, *drawn in state)
        self._load_masks(
            [None if new is None else row.matcher_after(new) for row, new in zip(rows, pending, strict=True)]
        )

    def step(self) -> None:
        contexts = self._drafter.propose(self._context, self.shape.drafts) if self.shape.drafts else None
        fed = self._tokens[:, None]
        if contexts is not None:
            fed = torch.cat([fed, contexts[:, 1:, -1]], dim=1)
        left, positions = self._left[:, None] - self._ahead, self._positions[:, None] + self._ahead
        logits = self._runner.logits(self._inputs(fed, positions, is_live := left > 0))

        columns = self._count[:, None] + self._ahead
        uniform = self._uniform.gather(1, columns).flatten().clone()  # Dynamo would specialize on a view of width 1.
        *sampled, top = self._chooser(logits, uniform, self._seen, self._allowed, self._runner.kernels.compiler)
        tokens, logprobs = (each.view_as(fed) for each in sampled)
        self._drawn.scatter_(1, columns, tokens)
        self._logprobs.scatter_(1, columns, logprobs)
        if top is not None:
            top = top.unflatten(0, fed.shape)
            self._top.scatter_(1, columns[..., None, None].expand_as(top), top)

        continues = (left > 1) & (tokens[..., None] != self._stop_ids).all(-1)
        if contexts is None:
            self._advance(is_live, is_live[:, 0], tokens[:, 0], continues[:, 0])
            return
        is_rejected = ~(continues[:, :-1] & (tokens[:, :-1] == fed[:, 1:]))
        is_kept = is_live & (F.pad(is_rejected.cumsum(1), (1, 0)) == 0)
        self._drafter.learn(contexts, tokens, logprobs, is_kept)
        last = ((count := is_kept.sum(1)) - 1).clamp(min=0)[:, None]
        newest = tokens.gather(1, last)[:, 0]
        self._context.copy_(shifted(contexts.take_along_dim(last[..., None], 1)[:, 0], newest))
        self._advance(is_kept, count, newest, continues.gather(1, last)[:, 0])

    def unload(self, rows: Sequence[Row]) -> list[int]:
        """Append the new tokens to the rows. Entry n of the result is how often a row kept over n tokens in a step."""
        integers = torch.cat([self._kept, self._drawn], dim=1)[: len(rows)].cpu().numpy()
        kept, drawn = np.split(integers, [len(self._ahead)], axis=1)
        results = kept.sum(1).tolist(), drawn.tolist(), self._logprobs[: len(rows)].tolist()
        top = self._top[: len(rows)].cpu().numpy() if self._top.numel() else None
        for number, (row, count, tokens, logprobs) in enumerate(zip(rows, *results, strict=True)):
            own = None if top is None else top[number, :count]
            row.extend(tokens[:count], logprobs[:count], self._chooser.sampling.stop_ids, own)
            row.source = row.slot
        if self.shape.drafts:
            self._drafter.note_learned(rows)
        if self._seen is not None:
            for row, seen in zip(rows, self._seen.clone(), strict=False):
                row.seen = seen
        return kept.sum(0).tolist()

    def _load_masks(self, matchers: list[Matcher | None]) -> None:
        assert self._allowed is not None
        self._allowed.copy_(self._chooser.allowed(matchers + [None] * (self.shape.rows - len(matchers))))

    def _room(self, row: Row) -> int:
        """Return how many tokens the row may sample. If drafts fill its pages, it idles until the next load."""
        return min(row.left, len(row.own) * self._page - row.own_tokens_after(0))

    def _inputs(self, tokens: Tensor, positions: Tensor, is_live: Tensor) -> ForwardInputs:
        offsets = (positions - self._own.bounds[:, :1]) * is_live
        pages = torch.where(is_live, self._own.pages.gather(1, offsets // self._page), SCRAP)
        places, positions = pages * self._page + offsets % self._page, torch.where(is_live, positions, -1)
        inputs = ForwardInputs(
            tokens.flatten(),
            positions.flatten(),
            places.flatten(),
            (self._shared, self._own),
            slots=self._next_slots(is_live[:, 0]),
        )
        if self._runner.reader:
            return inputs._replace(position_ids=((positions + self._shifts[:, None]) * is_live).view(1, -1))
        return inputs

    def _advance(self, is_kept: Tensor, count: Tensor, newest: Tensor, continues: Tensor) -> None:
        self._kept.add_(is_kept)
        self._count.add_(count)
        self._tokens.copy_(torch.where(continues, newest, self._tokens))
        self._positions.add_(count)
        self._left.add_(count, alpha=-1).mul_(continues)

    def _next_slots(self, is_live: Tensor) -> Slots | None:
        """Return the recurrent state slots for this step. A row reads its group's state first, and then its own."""
        if self._pieces is None:
            return None
        sources = torch.where(is_live, self._sources, BLANK)
        self._sources.copy_(self._slots)
        return Slots(self._pieces, sources, torch.where(is_live, self._slots, SCRAP))
