"""Score centering (arXiv 2609.20807), which removes the drift that a masked importance ratio adds to the gradient."""

import torch
from torch import Tensor

_LEAST_TAIL = 1e-6


def is_within(ratio: Tensor, low: float | None, high: float | None) -> Tensor:
    return ratio.clamp(low or 0.0, high) == ratio


def centering_term(logprobs: Tensor, sampler_logprobs: Tensor, low: float | None, high: float | None) -> Tensor:
    """Return a value for each position whose gradient is the sampler's expectation of m(ρ)·ρ·∇log π.

    Here ρ is a token's importance ratio, and m(ρ) is 1 from `low` to `high` and 0 elsewhere. The last dimension of both
    tensors holds the sampler's likeliest tokens, and an entry whose `sampler_logprobs` is -inf is left out. All the
    other tokens are assumed to share one ratio.
    """
    is_listed = sampler_logprobs.isfinite()
    p, q = torch.where(is_listed, logprobs.detach().exp(), 0.0), sampler_logprobs.exp()
    p_tail, q_tail = ((1 - each.sum(-1, keepdim=True)).clamp(min=_LEAST_TAIL) for each in (p, q))
    # The scores of all tokens average to 0 under the policy, so the tail's part is minus that of the listed tokens.
    weights = is_within(p / q, low, high).float() - is_within(p_tail / q_tail, low, high).float()
    return (weights * p * torch.where(is_listed, logprobs, 0.0)).sum(-1)
