"""Attention over a paged cache, in torch's own operations. No shape depends on a value, so a graph can hold it.

A segment is a list of pages with the rows that see it, such as a prompt and its group. Its keys are read once for all
those rows. A row sits in one segment of each level, and the levels' outputs are merged by log-sum-exp.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from umbel.kernels.attention import AttentionOptions, Sight, drained

HIDDEN = -1e30  # the score of a key that is not seen. It is finite, so that a row that sees none gives no NaN.
_MOST_ELEMENTS = 2**24  # of the keys or scores that exist at a time


class Pool(NamedTuple):
    """One layer's cache. Each is `[pages, key heads, tokens in a page, width]`, and finite throughout."""

    keys: Tensor
    values: Tensor


class Segments(NamedTuple):
    """One level.

    Attributes:
        seats: `[segments, seats]`: the rows that see each segment, and then -1.
        pages: `[segments, entries]`.
        bounds: `[segments, entries + 1]`. From its start, page n holds the positions `bounds[n]` to `bounds[n + 1]`.
    """

    seats: Tensor
    pages: Tensor
    bounds: Tensor


class PagedAttention:
    """For the layers of one forward pass, in which each row is one token.

    Args:
        positions: Of each row's token. At -1 a row is idle, and its output is finite but means nothing.
        places: Where each row's key goes: its page times the tokens in a page, plus its place there.
        lasts: The last position that each row sees in a two-way layer. By default it is the row's own.
    """

    def __init__(
        self, positions: Tensor, places: Tensor, levels: Sequence[Segments], lasts: Tensor | None = None
    ) -> None:
        self._positions, self._places, self._levels, self._lasts = positions, places, levels, lasts
        self._slots: dict[tuple[int, int], Tensor] = {}
        self._plans: dict[tuple[int, int, Sight], list[_Plan]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, pool: Pool, options: AttentionOptions) -> Tensor:
        """Store the rows' keys and values in `pool`, unless borrowed, and attend. Shapes are an `Attention`'s."""
        _, key_heads, page, _ = pool.keys.shape
        if not options.borrows_keys:
            self._store(key, value, pool)

        if (kind := (key_heads, page, options.sight)) not in self._plans:
            earliest, latest = self._earliest(options.sight), self._latest(options.sight)
            self._plans[kind] = [_Plan(level, earliest, latest, key_heads, page) for level in self._levels]
        # In fp32: some models' scores are large enough for half precision to distort the softmax.
        queries = query.transpose(1, 2).reshape(-1, query.size(1) // key_heads, query.size(3)).float() * options.scale
        (output, normalizer), *others = (plan.attend(queries, pool, options) for plan in self._plans[kind])
        for other, other_normalizer in others:
            output = output.lerp(other, (other_normalizer - normalizer).sigmoid())
            normalizer = torch.logaddexp(normalizer, other_normalizer)
        output = output.view(1, query.size(2), query.size(1), -1)
        if options.sinks is not None:
            output = drained(output, normalizer.view(output.shape[:-1]), options.sinks)
        return output.to(query.dtype)

    def _store(self, key: Tensor, value: Tensor, pool: Pool) -> None:
        _, key_heads, page, _ = pool.keys.shape
        if (key_heads, page) not in self._slots:
            blocks = self._places[:, None] // page * key_heads + torch.arange(key_heads, device=key.device)
            self._slots[key_heads, page] = (blocks * page + self._places[:, None] % page).flatten()
        for states, new in zip(pool, (key, value), strict=True):
            states.flatten(0, 2).index_copy_(0, self._slots[key_heads, page], new.transpose(1, 2).flatten(0, 2))

    def _earliest(self, sight: Sight) -> Tensor | None:
        """The first position that each row sees, or None if all see from the start."""
        return sight.earliest(self._positions) if sight.window or sight.chunk else None

    def _latest(self, sight: Sight) -> Tensor:
        """The last position that each row sees, and -1 for an idle one."""
        if self._lasts is None or not sight.two_way:
            return self._positions
        return sight.latest(self._positions, torch.where(self._positions < 0, 0, self._lasts - self._positions))


class _Plan:
    """What all layers of one kind need to know about a level."""

    def __init__(self, level: Segments, earliest: Tensor | None, latest: Tensor, key_heads: int, page: int) -> None:
        seats, pages, bounds = level
        device, rows, seated = seats.device, len(latest), seats.clamp(min=0)
        heads = torch.arange(key_heads, device=device)[:, None]
        self._blocks = pages[:, None] * key_heads + heads
        self._by_seat = seated[:, None] * key_heads + heads
        numbers = torch.arange(self._by_seat.numel(), device=device)
        targets = torch.where(seats[:, None] < 0, rows * key_heads, self._by_seat).flatten()
        self._by_row = seats.new_zeros(rows * key_heads + 1).scatter_(0, targets, numbers)[:-1]

        held = bounds[:, :-1, None] + torch.arange(page, device=device)
        is_held, held = (each.flatten(1)[:, None] for each in (held < bounds[:, 1:, None], held))
        visible = is_held & (held <= latest[seated][..., None])
        visible = visible if earliest is None else visible & (held >= earliest[seated][..., None])
        self._bias = torch.where(visible, 0.0, HIDDEN)[:, None, :, None]

    def attend(self, queries: Tensor, pool: Pool, options: AttentionOptions) -> tuple[Tensor, Tensor]:
        """For `[rows × key heads, group, width]`, the output over this level and its softmax's log-denominator."""
        (segments, key_heads, seats), (_, group, width) = self._by_seat.shape, queries.shape
        count = max(_MOST_ELEMENTS // (key_heads * self._bias.size(-1) * max(width, seats * group)), 1)
        parts = [self._attend_to(slice(at, at + count), queries, pool, options) for at in range(0, segments, count)]
        output, normalizer = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        return output.index_select(0, self._by_row), normalizer.index_select(0, self._by_row)

    def _attend_to(
        self, segments: slice, queries: Tensor, pool: Pool, options: AttentionOptions
    ) -> tuple[Tensor, Tensor]:
        """Results are `[segments × key heads × seats, group, n]`."""
        blocks, seats, group = self._blocks[segments], self._by_seat[segments], queries.size(1)
        scores = options.cap(_gathered(queries, seats) @ _gathered(pool.keys.flatten(0, 1), blocks).mT)
        scores.view(*seats.shape, group, -1).add_(self._bias[segments])
        weights = scores.softmax(-1)
        normalizer = scores.amax(-1) - weights.amax(-1).log_()
        output = weights @ _gathered(pool.values.flatten(0, 1), blocks)
        return output.view(-1, group, output.size(-1)), normalizer.view(-1, group, 1)


def _gathered(matrices: Tensor, numbers: Tensor) -> Tensor:
    """For each segment and key head, the matrices `numbers` one below the other, in fp32."""
    return matrices.index_select(0, numbers.flatten()).view(numbers.shape[:2].numel(), -1, matrices.size(-1)).float()
