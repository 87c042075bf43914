"""Attention over a paged KV cache in plain PyTorch. Shapes do not depend on values, so CUDA graph capture works.

A segment is a list of KV cache pages together with the rows that attend to them, such as a shared prompt and the rows
of its group. The segment's keys are read once for all those rows. Segments are organized in levels. Each row belongs to
one segment per level, and the levels' outputs are merged by log-sum-exp.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from umbel.kernels.attention import AttentionOptions, Sight, apply_sinks
from umbel.kernels.kv_pool import Pool

_MASKED = -1e30  # the score of a masked key. It is finite, so that a fully masked row does not give NaN.
_MAX_ELEMENTS = 2**24  # the limit on the gathered keys or scores that exist at a time


class Segments(NamedTuple):
    """The segments of one level.

    Attributes:
        seats: The rows that attend to each segment, padded with -1, with shape `[segments, seats]`.
        pages: The page table of each segment, with shape `[segments, entries]`.
        bounds: The position boundaries of the pages, with shape `[segments, entries + 1]`. Entry n holds the positions
            from `bounds[n]` up to `bounds[n + 1]`, starting at the page's first slot.
    """

    seats: Tensor
    pages: Tensor
    bounds: Tensor


class PagedAttention:
    """Paged attention for the layers of one forward pass, in which each row is one token.

    Args:
        positions: The position of each row's token. -1 marks an idle row, whose output is finite but meaningless.
        places: The cache slot for each row's key and value, which is `page * page size + offset`.
        lasts: The last position that each row attends to in a bidirectional layer. The default is the row's own
            position.
    """

    def __init__(
        self, positions: Tensor, places: Tensor, levels: Sequence[Segments], lasts: Tensor | None = None
    ) -> None:
        self._positions, self._places, self._levels, self._lasts = positions, places, levels, lasts
        self._slots: dict[tuple[int, int], Tensor] = {}
        self._plans: dict[tuple[int, int, Sight], list[_Plan]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, pool: Pool, options: AttentionOptions) -> Tensor:
        """Store the new keys and values in `pool`, unless the layer reuses another layer's, and compute attention.

        The shapes are the same as for `Attention`.
        """
        _, key_heads, page, _ = pool.keys.shape
        if not options.borrows_keys:
            self._store(key, value, pool)

        if (kind := (key_heads, page, options.sight)) not in self._plans:
            earliest, latest = self._earliest(options.sight), self._latest(options.sight)
            self._plans[kind] = [_Plan(level, earliest, latest, key_heads, page) for level in self._levels]
        # Use fp32, because some models' scores are so large that half precision would distort the softmax.
        queries = query.transpose(1, 2).reshape(-1, query.size(1) // key_heads, query.size(3)).float() * options.scale
        (output, normalizer), *others = (plan.attend(queries, pool, options) for plan in self._plans[kind])
        for other, other_normalizer in others:
            output = output.lerp(other, (other_normalizer - normalizer).sigmoid())
            normalizer = torch.logaddexp(normalizer, other_normalizer)
        output = output.view(1, query.size(2), query.size(1), -1)
        if options.sinks is not None:
            output = apply_sinks(output, normalizer.view(output.shape[:-1]), options.sinks)
        return output.to(query.dtype)

    def _store(self, key: Tensor, value: Tensor, pool: Pool) -> None:
        _, key_heads, page, _ = pool.keys.shape
        if (key_heads, page) not in self._slots:
            blocks = self._places[:, None] // page * key_heads + torch.arange(key_heads, device=key.device)
            self._slots[key_heads, page] = (blocks * page + self._places[:, None] % page).flatten()
        for states, new in zip(pool.paged, pool.entries(key[0].transpose(0, 1), value[0].transpose(0, 1)), strict=True):
            states.flatten(0, 2).index_copy_(0, self._slots[key_heads, page], new.flatten(0, 1))

    def _earliest(self, sight: Sight) -> Tensor | None:
        """Return the first position that each row attends to, or None if all rows attend from position 0."""
        return sight.earliest(self._positions) if sight.window or sight.chunk else None

    def _latest(self, sight: Sight) -> Tensor:
        """Return the last position that each row attends to, or -1 for an idle row."""
        if self._lasts is None or not sight.two_way:
            return self._positions
        return sight.latest(self._positions, torch.where(self._positions < 0, 0, self._lasts - self._positions))


class _Plan:
    """The gather indices and the mask of one level, shared by all layers with the same cache shape and mask options."""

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
        self._bias = torch.where(visible, 0.0, _MASKED)[:, None, :, None]

    def attend(self, queries: Tensor, pool: Pool, options: AttentionOptions) -> tuple[Tensor, Tensor]:
        """Return this level's output and log-sum-exp for queries of shape `[rows × key heads, group, width]`."""
        (segments, key_heads, seats), (_, group, width) = self._by_seat.shape, queries.shape
        count = max(_MAX_ELEMENTS // (key_heads * self._bias.size(-1) * max(width, seats * group)), 1)
        parts = [self._attend_to(slice(at, at + count), queries, pool, options) for at in range(0, segments, count)]
        output, normalizer = parts[0] if len(parts) == 1 else map(torch.cat, zip(*parts, strict=True))
        return output.index_select(0, self._by_row), normalizer.index_select(0, self._by_row)

    def _attend_to(
        self, segments: slice, queries: Tensor, pool: Pool, options: AttentionOptions
    ) -> tuple[Tensor, Tensor]:
        """Attend to a slice of the segments. Both results have shape `[segments × key heads × seats, group, n]`."""
        blocks, seats, group = self._blocks[segments], self._by_seat[segments], queries.size(1)
        seated, keys = _gathered(queries, seats), _gathered(pool.keys.flatten(0, 1), blocks)
        if pool.int8 is None:
            scores = options.cap(seated @ keys.mT)
        else:
            key_scales, value_scales = (_gathered(each.flatten(0, 1)[..., None], blocks).mT for each in pool.int8[:2])
            center, spread = (each.repeat(len(seats), 1)[:, None] for each in pool.int8[2:])
            scores = options.cap(torch.addcmul(seated @ center.mT, (seated * spread) @ keys.mT, key_scales))
        scores.view(*seats.shape, group, -1).add_(self._bias[segments])
        weights = scores.softmax(-1)
        normalizer = scores.amax(-1) - weights.amax(-1).log_()
        weights = weights if pool.int8 is None else weights.mul_(value_scales)
        output = weights @ _gathered(pool.values.flatten(0, 1), blocks)
        return output.view(-1, group, output.size(-1)), normalizer.view(-1, group, 1)


def _gathered(matrices: Tensor, numbers: Tensor) -> Tensor:
    """Stack the matrices at the indices `numbers` vertically for each segment and key head, in fp32."""
    return matrices.index_select(0, numbers.flatten()).view(numbers.shape[:2].numel(), -1, matrices.size(-1)).float()
