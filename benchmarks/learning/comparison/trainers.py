"""The trainers of the comparison, which isolate the reasons why importance weighting harms learning."""

import math
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from umbel import Group, GRPOTrainer, MicroBatch, Sample
from umbel.losses.importance import WeightedAdvantages, importance_weighted_advantages
from umbel.trainers.grpo import reweighting


class Watched(GRPOTrainer):
    """A trainer that logs `lone_success`: the fraction of its advantage that a stale group's only success keeps."""

    trains_on_zero_advantages = False

    def select_samples(self, groups: list[Group]) -> list[Sample]:
        for group in groups:
            successes = sum(sample.reward == 1 for sample in group.samples)
            for sample in group.samples:
                sample.extras["lone_success"] = successes == 1 and sample.reward == 1
        return super().select_samples(groups)

    def token_loss(self, batch: MicroBatch) -> Tensor:
        for row, sample in enumerate(batch.samples if torch.is_grad_enabled() else ()):
            if sample.extras["lone_success"] and sample.policy_version != self.state.global_step:
                self.log_metric("lone_success", float(batch.advantages[row, 0] / sample.advantage))
        return super().token_loss(batch)


class SuccessesOnly(Watched):
    """A trainer that reweights only the successes, and leaves the failures their unweighted advantages.

    Any harm that remains comes from successes that dominate their own baseline.
    """

    def token_loss(self, batch: MicroBatch) -> Tensor:
        plain = batch.advantages.new_tensor([[float(sample.advantage)] for sample in batch.samples]) * batch.mask
        return super().token_loss(replace(batch, advantages=torch.where(plain > 0, batch.advantages, plain)))


class LeaveOneOut(Watched):
    """A trainer that leaves each completion out of its own baseline, so a lone success keeps its whole advantage."""

    def train(self, *args: Any, **kwargs: Any) -> Any:
        with patch.object(reweighting, "importance_weighted_advantages", against_the_others):
            return super().train(*args, **kwargs)


def against_the_others(
    advantages: Tensor, log_weights: Tensor, scored: Tensor, clip: float | None
) -> WeightedAdvantages:
    """Compute `importance_weighted_advantages`, with each completion left out of its own weighted baseline."""
    bound = math.inf if clip is None else math.log(clip)
    bounded = log_weights.clamp(-bound, bound).masked_fill(~scored, -torch.inf)
    itself = torch.eye(advantages.size(-1), dtype=torch.bool, device=advantages.device)
    weights = torch.where(itself, -torch.inf, bounded.unsqueeze(-2)).softmax(-1).nan_to_num(0.0)
    baselines, size = (weights * advantages.unsqueeze(-2)).sum(-1), scored.sum(-1, keepdim=True)
    # With this factor, equal weights give the usual advantages relative to the group's mean.
    weighted = torch.where(scored, (advantages - baselines) * (size - 1) / size, 0.0)
    return importance_weighted_advantages(advantages, log_weights, scored, clip)._replace(advantages=weighted)
