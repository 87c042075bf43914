"""Advantage estimators. NaN marks a reward that does not apply, and such rewards are left out of all statistics.

Advantages are computed in float64, because rewards may be huge or nearly equal, and are returned in fp32.
"""

from typing import Literal, TypeAlias

import torch
from torch import Tensor

RewardScale: TypeAlias = Literal["group", "batch", "none"]
Aggregation: TypeAlias = Literal["sum_then_normalize", "normalize_then_sum"]

STD_FLOOR = 1e-4


def total_rewards(rewards: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted sum over the last dimension, which indexes the reward functions.

    The sum is NaN where no function applied.
    """
    total = (_to_float64(rewards) * weights).nansum(-1).to(torch.promote_types(rewards.dtype, torch.float32))
    return total.masked_fill(rewards.isnan().all(-1), torch.nan)


def group_advantages(rewards: Tensor, scale: RewardScale = "group") -> Tensor:
    """Subtract its group's mean from each reward, and divide by the standard deviation that `scale` selects.

    Args:
        rewards: The rewards, with shape `[groups, completions]`.
        scale: "group" divides by each group's standard deviation, "batch" divides by that of all rewards, and "none"
            does not divide.
    """
    rewards = _to_float64(rewards)
    if scale == "group":
        advantages = _standardize(rewards, dim=-1)
    elif scale == "batch":
        advantages = center(rewards, dim=-1) / (reward_std(rewards.flatten()) + STD_FLOOR)
    elif scale == "none":
        advantages = center(rewards, dim=-1)
    else:
        raise ValueError(f"Unknown scale {scale!r}. Choose 'group', 'batch' or 'none'.")
    return advantages.float().nan_to_num(0.0)


def leave_one_out_advantages(rewards: Tensor, normalize: bool = False) -> Tensor:
    """Subtract from each reward the mean of the other rewards in its group. A group's only reward gets 0.

    Args:
        rewards: The rewards, with shape `[groups, completions]`.
        normalize: Whether to divide by the standard deviation of all the advantages. Their mean is already 0.
    """
    count = (~rewards.isnan()).sum(-1, keepdim=True)
    advantages = center(_to_float64(rewards), dim=-1) * count / (count - 1)  # NaN if a group has one reward
    if normalize:
        advantages = advantages / (reward_std(advantages.flatten()) + STD_FLOOR)
    return advantages.float().nan_to_num(0.0)


def normalized_sum_advantages(rewards: Tensor, weights: Tensor) -> Tensor:
    """Standardize each function's rewards within each group, take their weighted sum, and standardize the sums.

    `rewards` has shape `[groups, completions, functions]`.
    """
    totals = total_rewards(_standardize(_to_float64(rewards), dim=1), weights)
    # Each group already sums to 0. Subtracting the mean again would add only rounding noise to the exact zeros.
    return (totals / (reward_std(totals.flatten()) + STD_FLOOR)).float().nan_to_num(0.0)


def reward_std(rewards: Tensor, dim: int = -1) -> Tensor:
    """Return the sample standard deviation along `dim`, keeping that dimension. Fewer than two rewards give 0."""
    squares = center(rewards, dim).square().nansum(dim, keepdim=True)
    count = (~rewards.isnan()).sum(dim, keepdim=True)
    return (squares / (count - 1).clamp(min=1)).sqrt()


def center(values: Tensor, dim: int) -> Tensor:
    """Subtract the mean along `dim`."""
    # Subtract the maximum first, so that equal rewards cancel exactly. Their rounded mean might not equal them.
    shifted = values - values.nan_to_num(-torch.inf).amax(dim, keepdim=True)
    return shifted - shifted.nanmean(dim, keepdim=True)


def _to_float64(values: Tensor) -> Tensor:
    return values.float() if values.is_mps else values.double()


def _standardize(values: Tensor, dim: int) -> Tensor:
    return center(values, dim) / (reward_std(values, dim) + STD_FLOOR)
