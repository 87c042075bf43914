"""Which tokens keep their policy loss. True keeps."""

import torch
from torch import Tensor

from umbel.losses.reduction import token_mean

# The first tokens of a group tie exactly. Rounding must not decide which of them fall on the threshold's far side.
_TIE_TOLERANCE = 1e-5


def off_policy_mask(
    logprobs: Tensor, sampler_logprobs: Tensor, advantages: Tensor, mask: Tensor, threshold: float
) -> Tensor:
    """Drop bad completions from which the policy has already moved by more than `threshold` nats a token."""
    drift = token_mean(sampler_logprobs - logprobs.detach(), mask)
    return (advantages >= 0) | (drift <= threshold)


def top_entropy_mask(entropy: Tensor, mask: Tensor, quantile: float) -> Tensor:
    """Keep the share `quantile` of the unmasked tokens that has the highest entropy."""
    mask = mask.bool()
    # torch.quantile refuses more than 2^24 values, which a large step has.
    ascending = entropy.detach().masked_fill(~mask, torch.inf).flatten().sort().values
    first_kept = ((mask.sum() - 1) * (1 - quantile) * (1 - 1e-6)).ceil().long().clamp(min=0)
    return mask & (entropy >= ascending.take(first_kept) * (1 - _TIE_TOLERANCE))
