"""Computing importance-weighted advantages for groups that have stale samples."""

from dataclasses import dataclass

import torch
from torch import Tensor

from umbel.losses import importance_weighted_advantages, log_importance_weights
from umbel.losses.importance import unnormalized_weighted_advantages
from umbel.rollouts.groups import SampleInfo
from umbel.trainers.grpo.config import GRPOConfig
from umbel.types import Sample, spread
from umbel.utils.metrics import Metrics
from umbel.utils.tensors import index_tensor


def scored_members(group: list[SampleInfo]) -> list[SampleInfo]:
    """Return the members that have a reward, which make up the group's baseline."""
    return [info for info in group if info.reward is not None]


def log_weights(samples: list[Sample], logprobs: Tensor, args: GRPOConfig) -> Tensor:
    """Return each sample's log importance weight, given its `[samples, tokens]` log-probabilities under the policy."""
    old = spread(samples, [torch.nan if s.old_logprobs is None else s.old_logprobs for s in samples], logprobs.device)
    old = torch.where(old.isnan(), logprobs.detach(), old)  # A fresh sample has no `old_logprobs`.
    mask = spread(samples, [sample.mask_array for sample in samples], logprobs.device)
    return log_importance_weights(logprobs, old, mask, args.importance_weight_level)


@dataclass
class Reweighter:
    args: GRPOConfig
    metrics: Metrics

    def shifts(
        self, groups: list[list[SampleInfo]], infos: list[SampleInfo], weights: Tensor, log: bool = True
    ) -> Tensor:
        """Return the amount to add to the advantage of each of `infos`, given their `log_weights` as `weights`.

        `infos` must be the members of `groups` that have a reward.
        """
        if any(info.has_token_advantages for group in groups for info in group):
            raise ValueError(
                "`importance_weighted_advantages` needs one advantage for each completion, but `compute_advantages` "
                "gave one for each token. Turn it off, or add the per-token part in `token_loss`."
            )
        device, nowhere, width = weights.device, len(infos), max(map(len, groups))
        row_of = {info: row for row, info in enumerate(infos)}
        grid = [[row_of[info] for info in scored_members(group)] for group in groups]
        rows = index_tensor([row + [nowhere] * (width - len(row)) for row in grid], device)
        scored, within = rows != nowhere, rows.clamp(max=nowhere - 1)

        plain = torch.tensor([info.advantage for info in infos]).to(device, non_blocking=True)[within]
        if (args := self.args).weighs_rewards:
            rewards = torch.tensor([*(info.reward for info in infos), torch.nan], dtype=torch.float64, device=device)
            clip, scale = args.importance_weight_clip_max, args.scale_rewards == "group"
            weighted = unnormalized_weighted_advantages(rewards[rows], weights[within], clip, scale)
        else:
            weighted = importance_weighted_advantages(plain, weights[within], scored, args.importance_weight_clip)
        if log:
            sizes = index_tensor(list(map(len, groups)), device)
            self.metrics.mean("iw/ess", weighted.effective_share * width / sizes)
            self.metrics.mean("iw/clamped_ratio", weighted.clamped, scored)
        return plain.new_zeros(nowhere + 1).index_put((rows,), weighted.advantages - plain)[:nowhere]
