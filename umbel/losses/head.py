"""From hidden states to log-probabilities and entropies, one slice of the vocabulary at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# A CPU is fastest when a slice stays in its cache, and an accelerator when there are few kernel launches.
_CPU_CHUNK_ELEMENTS = 2**20
_ACCELERATOR_CHUNK_ELEMENTS = 2**26
_MIN_CHUNK_SIZE = 512


@dataclass(frozen=True)
class LogitTransform:
    """What stands between a linear head and the softmax: `softcap · tanh(scale · x / softcap) / temperature`."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def __call__(self, logits: Tensor) -> Tensor:
        if self.softcap is not None:
            return (logits * (self.scale / self.softcap)).tanh_() * (self.softcap / self.temperature)
        return logits if self.scale == self.temperature else logits * (self.scale / self.temperature)

    def slope(self, transformed: Tensor) -> Tensor | float:
        """The derivative, given the transform's result."""
        linear = self.scale / self.temperature
        if self.softcap is None:
            return linear
        return (1 - (transformed * (self.temperature / self.softcap)).square()) * linear


def chunked_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    transform: LogitTransform = LogitTransform(),
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability and each position's entropy, differentiable and in fp32.

    `hidden` is `[tokens, width]` and sets the precision of the matrix products. No more than
    `tokens × chunk_size` logits exist at a time, forward or backward.
    """
    if chunk_size is None:
        elements = _CPU_CHUNK_ELEMENTS if hidden.device.type == "cpu" else _ACCELERATOR_CHUNK_ELEMENTS
        chunk_size = max(elements // max(len(hidden), 1) // _MIN_CHUNK_SIZE, 1) * _MIN_CHUNK_SIZE
    return _ChunkedLogprobs.apply(hidden, weight, bias, targets, transform, chunk_size)


def logprobs_and_entropy(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The same two results from whole logits."""
    # A model may bar a token with -inf, and 0 × -inf is NaN.
    logprobs = logits.float().log_softmax(-1).clamp(min=-1e30)
    return logprobs.gather(-1, targets.unsqueeze(-1)).squeeze(-1), -(logprobs.exp() * logprobs).sum(-1)


@dataclass(frozen=True)
class _Chunk:
    span: slice
    weight: Tensor
    logits: Tensor
    has_target: Tensor
    target_column: Tensor


def _chunks(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, transform: LogitTransform, size: int
) -> Iterator[_Chunk]:
    for start in range(0, len(weight), size):
        span = slice(start, start + size)
        rows = weight[span].to(hidden.dtype)
        logits = F.linear(hidden, rows, None if bias is None else bias[span].to(hidden.dtype))
        column = (targets - start).clamp(0, len(rows) - 1)
        yield _Chunk(span, rows, transform(logits.float()), column == targets - start, column.unsqueeze(-1))


class _ChunkedLogprobs(torch.autograd.Function):
    """Slices run along the vocabulary, so each row of the weight's gradient is written exactly once."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        size: int,
    ) -> tuple[Tensor, Tensor]:
        target_logits = hidden.new_zeros(len(hidden), dtype=torch.float32)
        summaries = []
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk in _chunks(hidden, weight, bias, targets, transform, size):
                picked = chunk.logits.gather(-1, chunk.target_column).squeeze(-1)
                target_logits = torch.where(chunk.has_target, picked, target_logits)
                peak = chunk.logits.amax(-1)
                shifted = chunk.logits.sub_(peak.unsqueeze(-1))
                mass = shifted.exp()
                summaries.append(torch.stack([peak, mass.sum(-1), mass.mul_(shifted).sum(-1)]))
        peaks, masses, moments = torch.stack(summaries, dim=-1)
        normalizer = (peaks + masses.log()).logsumexp(-1)
        offsets = peaks - normalizer.unsqueeze(-1)
        entropy = -(offsets.exp() * (moments + offsets * masses)).sum(-1)

        ctx.save_for_backward(hidden, weight, bias, targets, normalizer, entropy)
        ctx.transform, ctx.size = transform, size
        ctx.set_materialize_grads(False)
        return target_logits - normalizer, entropy

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normalizer, entropy = ctx.saved_tensors
        d_logprobs = (torch.zeros_like(entropy) if d_logprobs is None else d_logprobs).unsqueeze(-1)
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        d_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        with torch.autocast(hidden.device.type, enabled=False):
            for chunk in _chunks(hidden, weight, bias, targets, ctx.transform, ctx.size):
                slope = ctx.transform.slope(chunk.logits)
                logprobs = chunk.logits.sub_(normalizer.unsqueeze(-1))
                pull = d_logprobs
                if d_entropy is not None:
                    pull = pull + d_entropy.unsqueeze(-1) * (logprobs + entropy.unsqueeze(-1))
                d_logits = logprobs.exp_().mul_(-pull)
                d_logits.scatter_add_(-1, chunk.target_column, d_logprobs * chunk.has_target.unsqueeze(-1))
                d_logits = d_logits.mul_(slope).to(hidden.dtype)
                d_hidden += d_logits @ chunk.weight
                if d_weight is not None:
                    d_weight[chunk.span] = d_logits.T @ hidden
                if d_bias is not None:
                    d_bias[chunk.span] = d_logits.sum(0)
        return d_hidden.to(hidden.dtype), d_weight, d_bias, None, None, None
