"""Top-k, top-p and min-p filtering without sorting the vocabulary. Each filter keeps the logits above a threshold."""

import torch
from torch import Tensor


def filter_logits(
    logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float, min_p_first: bool
) -> Tensor:
    """Return the logits with -inf for every filtered token. Tokens with equal logits are all kept or all removed."""
    peak = logits.amax(-1, keepdim=True).float()

    def above(threshold: Tensor) -> Tensor:
        return logits.masked_fill(logits < threshold, -torch.inf)

    def apply_min_p() -> Tensor:
        return logits.masked_fill(((logits - peak) / temperature).exp() < min_p, -torch.inf)

    if min_p > 0 and min_p_first:
        logits = apply_min_p()
    if 0 < top_k < logits.size(-1):
        logits = above(logits.topk(top_k, sorted=False).values.amin(-1, keepdim=True))
    if top_p < 1:
        logits = above(_nucleus_threshold(logits, peak, temperature, top_p))
    return apply_min_p() if min_p > 0 and not min_p_first else logits


def _nucleus_threshold(logits: Tensor, peak: Tensor, temperature: float, top_p: float) -> Tensor:
    """Return the largest threshold for which the logits at or above it hold at least `top_p` of the probability.

    The search is a bisection over the dtype's ordered bit patterns, which takes one pass over the logits per bit.
    """
    bits = 8 * logits.itemsize
    masses = ((logits - peak) / temperature).exp()
    needed = (top_p * masses.sum(-1, keepdim=True)).clamp(min=0.5)  # the likeliest token has a mass of 1

    def value(rank: Tensor) -> Tensor:
        pattern = torch.where(rank < 0, -rank - 2 ** (bits - 1) - 1, rank)  # floats are sign-magnitude
        return pattern.to(torch.int16 if bits == 16 else torch.int32).view(logits.dtype)

    rank = torch.full_like(peak, -(2 ** (bits - 1)), dtype=torch.int64)
    for bit in reversed(range(bits)):
        held = torch.where(logits >= value(rank + 2**bit), masses, 0.0).sum(-1, keepdim=True)
        rank = torch.where(held >= needed, rank + 2**bit, rank)
    return value(rank)
