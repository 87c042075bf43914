"""Importance ratios between the trained policy and the one that sampled. Token tensors are `[samples, tokens]`."""

import math
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from umbel.losses.reduction import token_mean, token_sum

RatioLevel: TypeAlias = Literal["token", "sequence"]
WeightLevel: TypeAlias = Literal["sequence", "token_mean"]


def importance_ratio(logprobs: Tensor, old_logprobs: Tensor, mask: Tensor, level: RatioLevel = "token") -> Tensor:
    """π / π_old for each token, or its geometric mean over each completion as `[samples, 1]`."""
    log_ratio = torch.where(mask.bool(), logprobs - old_logprobs, 0.0)
    if level == "token":
        return log_ratio.exp()
    if level == "sequence":
        return token_mean(log_ratio, mask).exp()
    raise ValueError(f"Unknown level {level!r}. Choose 'token' or 'sequence'.")


def log_importance_weights(
    logprobs: Tensor, old_logprobs: Tensor, mask: Tensor, level: WeightLevel = "sequence"
) -> Tensor:
    """log(π / π_old) of each whole completion, or its mean over the tokens, as `[samples]` without gradient."""
    if level not in ("sequence", "token_mean"):
        raise ValueError(f"Unknown level {level!r}. Choose 'sequence' or 'token_mean'.")
    reduce = token_sum if level == "sequence" else token_mean
    return reduce(logprobs.detach() - old_logprobs, mask).squeeze(-1)


class WeightedAdvantages(NamedTuple):
    """Advantages against the weighted baseline, and how far that baseline can be trusted.

    Attributes:
        advantages: `[..., completions]`.
        effective_share: For each group, 1 / Σ ŵ² as a share of its size. It is 1 for equal weights.
        clamped: For each completion, whether its weight was clamped.
    """

    advantages: Tensor
    effective_share: Tensor
    clamped: Tensor


def importance_weighted_advantages(
    advantages: Tensor, log_weights: Tensor, scored: Tensor | None = None, clip: float | None = 5.0
) -> WeightedAdvantages:
    """Move each group's baseline from the sampling policy's value to an estimate of the current policy's.

    The last axis holds a group. Completions that are not `scored` carry no weight and keep an advantage of 0.
    Weights are held within [1 / `clip`, `clip`].
    """
    scored = torch.ones_like(advantages, dtype=torch.bool) if scored is None else scored
    bound = math.inf if clip is None else math.log(clip)
    weights = log_weights.clamp(-bound, bound).masked_fill(~scored, -torch.inf).softmax(-1).nan_to_num(0.0)
    baseline = (weights * advantages).sum(-1, keepdim=True)
    effective_size = weights.square().sum(-1).reciprocal().nan_to_num(posinf=0.0)
    return WeightedAdvantages(
        advantages=torch.where(scored, advantages - baseline, 0.0).detach(),
        effective_share=effective_size / advantages.size(-1),
        clamped=scored & (log_weights.abs() > bound),
    )
