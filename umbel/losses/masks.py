"""Masks that select the tokens that contribute to the policy loss. True means that a token is kept."""

import torch
from torch import Tensor

from umbel.losses.reduction import token_mean

# The first tokens of a group's completions have equal entropy. Rounding must not put only some below the threshold.
_TIE_TOLERANCE = 1e-5


def off_policy_mask(
    logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, mask: Tensor, threshold: float
) -> Tensor:
    """Mask out completions that have a negative advantage and are too far off-policy.

    A completion is too far off-policy if the mean of `sampler_logprobs - logprobs` exceeds `threshold` nats per token.
    """
    drift = token_mean(sampler_logprobs - logprobs.detach(), mask)
    return (advantages >= 0) | (drift <= threshold)


def top_entropy_mask(entropy: Tensor, mask: Tensor, quantile: float) -> Tensor:
    """Keep the fraction `quantile` of the unmasked tokens that have the highest entropy."""
    mask = mask.bool()
    # torch.quantile accepts at most 2^24 values, and a large step has more.
    ascending = entropy.detach().masked_fill(~mask, torch.inf).flatten().sort().values
    first_kept = ((mask.sum() - 1) * (1 - quantile) * (1 - 1e-6)).ceil().long().clamp(min=0)
    return mask & (entropy >= ascending.take(first_kept) * (1 - _TIE_TOLERANCE))
