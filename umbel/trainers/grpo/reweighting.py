"""Computing importance-weighted advantages for groups that have stale samples."""

import torch
from torch import Tensor

from umbel.losses import importance_weighted_advantages, log_importance_weights
from umbel.losses.importance import unnormalized_weighted_advantages
from umbel.rollouts.groups import SampleInfo
from umbel.trainers.grpo.config import GRPOConfig
from umbel.types import Sample, spread_over
from umbel.utils.metrics import Metrics


def scored_members(group: list[SampleInfo]) -> list[SampleInfo]:
    """Return the members that have a reward, which make up the group's baseline."""
    return [info for info in group if info.reward is not None]


def log_weight(sample: Sample, logprobs: Tensor, args: GRPOConfig) -> float:
    """Return a sample's log importance weight, given its tokens' log-probabilities under the current policy."""
    old = spread_over([sample], [sample.old_logprobs], logprobs)[0]  # A fresh sample has no `old_logprobs`.
    return log_importance_weights(logprobs, old, torch.tensor(sample.mask_array), args.importance_weight_level).item()


def advantage_shifts(
    groups: list[list[SampleInfo]], infos: list[SampleInfo], weights: Tensor, args: GRPOConfig, metrics: Metrics | None
) -> list[float]:
    """Return the amount to add to the advantage of each of `infos`, given their log importance `weights`.

    `infos` must be the members of `groups` that have a reward.
    """
    if any(info.has_token_advantages for group in groups for info in group):
        raise ValueError(
            "`importance_weighted_advantages` needs one advantage for each completion, but `compute_advantages` "
            "gave one for each token. Turn it off, or add the per-token part in `token_loss`."
        )
    padding, width = len(infos), max(map(len, groups))
    row_of = {info: row for row, info in enumerate(infos)}
    grid = [[row_of[info] for info in scored_members(group)] for group in groups]
    rows = torch.tensor([row + [padding] * (width - len(row)) for row in grid])
    scored, within = rows != padding, rows.clamp(max=padding - 1)

    plain = torch.tensor([info.advantage for info in infos])[within]
    if args.weighs_rewards:
        rewards = torch.tensor([*(info.reward for info in infos), torch.nan], dtype=torch.float64)
        clip, scale = args.importance_weight_clip_max, args.scale_rewards == "group"
        weighted = unnormalized_weighted_advantages(rewards[rows], weights[within], clip, scale)
    else:
        weighted = importance_weighted_advantages(plain, weights[within], scored, args.importance_weight_clip)
    if metrics:
        metrics.mean("iw/ess", weighted.effective_share * width / torch.tensor(list(map(len, groups))))
        metrics.mean("iw/clamped_ratio", weighted.clamped, scored)
    return plain.new_zeros(padding + 1).index_put((rows,), weighted.advantages - plain)[:padding].tolist()
