"""Applying importance-weighted advantages to groups, from whichever forward pass has their log-probabilities."""

from dataclasses import dataclass

import torch
from torch import Tensor

from umbel.losses import importance_weighted_advantages, log_importance_weights
from umbel.trainers.grpo.config import GRPOConfig
from umbel.types import Group, Sample, spread
from umbel.utils.metrics import Metrics
from umbel.utils.tensors import index_tensor


def scored_samples(group: Group) -> list[Sample]:
    """The completions that make up the group's baseline."""
    return [sample for sample in group.samples if sample.reward is not None]


@dataclass
class Reweighter:
    args: GRPOConfig
    metrics: Metrics

    def shifts(self, groups: list[Group], samples: list[Sample], logprobs: Tensor, log: bool = True) -> Tensor:
        """What to add to the advantage of each of `samples`, which include every scored member of `groups`.

        `logprobs` is their `[samples, tokens]` table under the current policy.
        """
        device, nowhere = logprobs.device, len(samples)
        row_of = {sample: row for row, sample in enumerate(samples)}
        grid = [[nowhere if s.reward is None else row_of[s] for s in group.samples] for group in groups]
        rows = index_tensor(grid, device)
        scored = rows != nowhere

        old = spread(samples, [0.0 if s.old_logprobs is None else s.old_logprobs for s in samples], device)
        mask = spread(samples, [sample.loss_mask for sample in samples], device)
        log_weights = log_importance_weights(logprobs, old, mask, self.args.importance_weight_level)
        plain = torch.stack([_scalar_advantage(sample) for group in groups for sample in group.samples])
        plain = plain.view(rows.shape).to(device, non_blocking=True)
        weighted = importance_weighted_advantages(
            plain, log_weights[rows.clamp(max=nowhere - 1)], scored, self.args.importance_weight_clip
        )
        if log:
            self.metrics.mean("iw/ess", weighted.effective_share)
            self.metrics.mean("iw/clamped_ratio", weighted.clamped, scored)
        return plain.new_zeros(nowhere + 1).index_put((rows,), weighted.advantages - plain)[:nowhere]


def _scalar_advantage(sample: Sample) -> Tensor:
    if sample.advantage.dim():
        raise ValueError(
            "`importance_weighted_advantages` needs one advantage for each completion, but `compute_advantages` gave "
            "one for each token. Turn it off, or add the per-token part in `token_loss`."
        )
    return sample.advantage
