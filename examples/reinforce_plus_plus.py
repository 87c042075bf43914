"""REINFORCE++ (arXiv 2501.03262), which needs no groups and puts the KL penalty in the reward.

This script takes the same arguments as `umbel grpo`.
"""

import torch

from umbel import Group, GRPOConfig, GRPOTrainer, Sample
from umbel.scripts import run_training


class ReinforcePlusPlusTrainer(GRPOTrainer):
    """A trainer with per-token advantages.

    A token's advantage is the reward minus the KL penalty of that token and all later ones, standardized over the whole
    rollout.
    """

    needs_reference = True
    kl_coef = 0.05

    def compute_rewards(self, samples: list[Sample]) -> torch.Tensor:
        rewards = super().compute_rewards(samples)
        for sample, ours, theirs in zip(samples, self.score(samples), self.score(samples, "reference"), strict=True):
            sample.extras["kl_to_come"] = (ours.logprobs - theirs.logprobs).flip(0).cumsum(0).flip(0)
        return rewards

    def compute_advantages(self, groups: list[Group]) -> list[list[torch.Tensor]]:
        samples = [sample for group in groups for sample in group.samples]
        returns = {sample: (sample.reward or 0.0) - self.kl_coef * sample.extras["kl_to_come"] for sample in samples}
        counted = torch.cat([returns[sample][torch.tensor(sample.mask_array)] for sample in samples])
        std, mean = torch.std_mean(counted, correction=0)
        return [[(returns[sample] - mean) / (std + 1e-4) for sample in group.samples] for group in groups]


if __name__ == "__main__":
    run_training(ReinforcePlusPlusTrainer, GRPOConfig, output_dir="outputs/reinforce_plus_plus", num_generations=1)
