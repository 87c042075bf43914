"""Attention over blocks on a CPU, where torch's own backward pass takes three times as long as plain products do."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_LARGEST_HALF_PRECISION_SCORE = 1024  # beyond this, a normalizer in bf16 may be off by more than 2


class Tile(NamedTuple):
    """The row's next few queries.

    Attributes:
        keys: The places of their keys.
        last_bias: The additive `[queries, keys]` mask of the last of those. Every query sees all that come before.
    """

    keys: Tensor
    last_bias: Tensor

    def bias(self, group: int) -> Tensor:
        """`[group × queries, keys]`. Kept for every tile, these would grow with the square of a prompt's length."""
        bias = self.last_bias.new_zeros(group, len(self.last_bias), len(self.keys))
        bias[..., -self.last_bias.size(1) :] = self.last_bias
        return bias.flatten(0, 1)


def tiled_attention(
    query: Tensor, key: Tensor, value: Tensor, tiles: Sequence[Tile], scale: float, sinks: Tensor | None = None
) -> Tensor:
    """Shapes are an `Attention`'s, with a batch of one. Neither scores nor copies of keys outlive their tile."""
    grouped = query[0].unflatten(0, (key.size(1), -1))
    sinks = None if sinks is None else sinks.reshape(key.size(1), -1, 1, 1)
    output = _TiledAttention.apply(grouped, key[0], value[0], sinks, tiles, scale)
    return output.flatten(0, 1).transpose(0, 1).unsqueeze(0)


class _TiledAttention(torch.autograd.Function):
    """Queries and outputs are `[key heads, group, tokens, width]`, and keys and values lack the group."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tiles: Sequence[Tile], scale: float
    ) -> Tensor:
        output = _token_major(query)
        normalizer = query.new_empty(*query.shape[:-1], 1, dtype=torch.promote_types(query.dtype, torch.float32))
        for tile, span in _spans(tiles):
            states = _stacked(query, span), key.index_select(1, tile.keys), value.index_select(1, tile.keys)
            results = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *(each[None] for each in states), attn_mask=tile.bias(query.size(1)), scale=scale
            )
            for whole, part in zip((output, normalizer), results, strict=True):
                _unstack(part, whole, span)
        if sinks is not None:  # once the normalizer counts the sink, the backward pass is the same as without one
            output.mul_((normalizer - sinks).sigmoid())
            normalizer = torch.logaddexp(normalizer, sinks)
        ctx.save_for_backward(query, key, value, sinks, output, normalizer)
        ctx.tiles, ctx.scale = tiles, scale
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, normalizer = ctx.saved_tensors
        if normalizer.abs().max() > _LARGEST_HALF_PRECISION_SCORE:
            query, key, value = (states.to(normalizer.dtype) for states in (query, key, value))
        # A product is rounded after its addend is added. Less its row's normalizer, a score is a log-probability, so
        # the more it matters, the finer it is rounded. The normalizer's own rounding is taken out of the gradient.
        rounded = normalizer.to(query.dtype)
        d_output = (d_output * (rounded - normalizer).exp()).to(query.dtype)
        mean = (d_output * output).sum(-1, keepdim=True)
        d_sinks = None
        if ctx.needs_input_grad[3]:
            d_sinks = -((sinks.to(normalizer.dtype) - rounded).exp() * mean).sum(2, keepdim=True).to(sinks.dtype)
        d_query = _token_major(query)
        d_key, d_value = (normalizer.new_zeros(key.shape) for _ in range(2))
        with torch.autocast("cpu", enabled=False):
            for tile, span in _spans(ctx.tiles):
                queries, d_outputs = _stacked(query, span), _stacked(d_output, span)
                keys, values = key.index_select(1, tile.keys), value.index_select(1, tile.keys)
                weights = tile.bias(query.size(1)) - _stacked(rounded, span)
                weights.baddbmm_(queries, keys.mT, alpha=ctx.scale).exp_()
                d_scores = _stacked(mean, span).baddbmm(d_outputs, values.mT, beta=-ctx.scale, alpha=ctx.scale)
                d_scores.mul_(weights)
                _unstack(d_scores @ keys, d_query, span)
                d_key.index_add_(1, tile.keys, (d_scores.mT @ queries).to(d_key.dtype))
                d_value.index_add_(1, tile.keys, (weights.mT @ d_outputs).to(d_value.dtype))
        return d_query, d_key.to(key.dtype), d_value.to(value.dtype), d_sinks, None, None


def _spans(tiles: Sequence[Tile]) -> Iterator[tuple[Tile, slice]]:
    start = 0
    for tile in tiles:
        yield tile, slice(start, start := start + len(tile.last_bias))


def _stacked(grouped: Tensor, span: slice) -> Tensor:
    """A key head's queries as one longer matrix, which a CPU multiplies faster."""
    return grouped[:, :, span].flatten(1, 2).contiguous()


def _unstack(stacked: Tensor, grouped: Tensor, span: slice) -> None:
    part = grouped[:, :, span]
    part.copy_(stacked.reshape(part.shape))


def _token_major(grouped: Tensor) -> Tensor:
    """An empty tensor of the same shape, laid out as the model's projections read it, so that they need no copy."""
    return torch.empty_permuted(grouped.shape, (2, 0, 1, 3), dtype=grouped.dtype, device=grouped.device)
