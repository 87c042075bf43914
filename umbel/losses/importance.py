"""Importance ratios between the trained policy and the sampling policy. Per-token tensors are `[samples, tokens]`."""

import math
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from umbel.losses.advantages import STD_FLOOR, reward_std
from umbel.losses.reduction import token_mean, token_sum

RatioLevel: TypeAlias = Literal["token", "sequence"]
WeightLevel: TypeAlias = Literal["sequence", "token_mean"]
WeightEstimator: TypeAlias = Literal["self_normalized", "unnormalized"]


def importance_ratio(logprobs: Tensor, old_logprobs: Tensor, mask: Tensor, level: RatioLevel = "token") -> Tensor:
    """Return π / π_old for each token, or its geometric mean over each completion with shape `[samples, 1]`."""
    log_ratio = torch.where(mask.bool(), logprobs - old_logprobs, 0.0)
    if level == "token":
        return log_ratio.exp()
    if level == "sequence":
        return token_mean(log_ratio, mask).exp()
    raise ValueError(f"Unknown level {level!r}. Choose 'token' or 'sequence'.")


def log_importance_weights(
    logprobs: Tensor, old_logprobs: Tensor, mask: Tensor, level: WeightLevel = "sequence"
) -> Tensor:
    """Return log(π / π_old) summed or averaged over each completion, with shape `[samples]` and without gradients."""
    if level not in ("sequence", "token_mean"):
        raise ValueError(f"Unknown level {level!r}. Choose 'sequence' or 'token_mean'.")
    reduce = token_sum if level == "sequence" else token_mean
    return reduce(logprobs.detach() - old_logprobs, mask).squeeze(-1)


class WeightedAdvantages(NamedTuple):
    """The result of `importance_weighted_advantages`, whose docstring describes the fields."""

    advantages: Tensor
    effective_share: Tensor
    clamped: Tensor


def importance_weighted_advantages(
    advantages: Tensor, log_weights: Tensor, scored: Tensor | None = None, clip: float | None = 5.0
) -> WeightedAdvantages:
    """Replace each group's baseline with an importance-weighted estimate of the current policy's value.

    The last dimension indexes the completions of a group. Completions that are not `scored` get a weight of 0 and keep
    an advantage of 0. Weights are clamped to [1 / `clip`, `clip`].

    Returns:
        A named tuple of three tensors. `advantages` has the new advantages, with shape `[..., completions]`.
            `effective_share` has each group's effective sample size 1 / Σ ŵ² divided by its size, which is 1 for equal
            weights. `clamped` tells whether each completion's weight was clamped.
    """
    scored = torch.ones_like(advantages, dtype=torch.bool) if scored is None else scored
    bound = math.inf if clip is None else math.log(clip)
    weights = log_weights.clamp(-bound, bound).masked_fill(~scored, -torch.inf).softmax(-1).nan_to_num(0.0)
    baseline = (weights * advantages).sum(-1, keepdim=True)
    return WeightedAdvantages(
        advantages=torch.where(scored, advantages - baseline, 0.0).detach(),
        effective_share=_effective_share(weights),
        clamped=scored & (log_weights.abs() > bound),
    )


def unnormalized_weighted_advantages(
    rewards: Tensor, log_weights: Tensor, clip_max: float = 2.0, scale: bool = True
) -> WeightedAdvantages:
    """Subtract from each reward its group's mean of the weighted rewards min(w, `clip_max`) × r.

    The last dimension indexes the completions of a group. A reward of NaN is left out and gets an advantage of 0, and
    so does a group's only reward. The weights are not normalized, so equal rewards can have an advantage other than 0.

    Args:
        scale: Whether to divide by the standard deviation of the group's weighted rewards.

    Returns:
        The same named tuple as `importance_weighted_advantages`.
    """
    scored, bound = ~rewards.isnan(), math.log(clip_max)
    bounded = log_weights.detach().to(rewards.dtype).clamp(max=bound).masked_fill(~scored, -torch.inf)
    weighted = bounded.exp() * rewards
    # Averaging the differences makes equal rewards with weights of 1 cancel exactly.
    advantages = (rewards.unsqueeze(-1) - weighted.unsqueeze(-2)).nanmean(-1)
    if scale:
        advantages = advantages / (reward_std(weighted) + STD_FLOOR)
    return WeightedAdvantages(
        advantages=torch.where(scored & (scored.sum(-1, keepdim=True) > 1), advantages, 0.0).float(),
        effective_share=_effective_share(bounded.softmax(-1).nan_to_num(0.0)).float(),
        clamped=scored & (log_weights > bound),
    )


def _effective_share(normalized_weights: Tensor) -> Tensor:
    return normalized_weights.square().sum(-1).reciprocal().nan_to_num(posinf=0.0) / normalized_weights.size(-1)
