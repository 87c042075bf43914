"""Online DPO (arXiv 2402.04792), as an example of a loss on pairs of samples that must stay in one micro-batch.

This script takes the same arguments as `umbel grpo`.
"""

import torch

from umbel import Group, GRPOConfig, GRPOTrainer, MicroBatch
from umbel.scripts import run_training


class OnlineDPOTrainer(GRPOTrainer):
    """A trainer that applies the DPO loss to the best and the worst completion of each group.

    With `loss_type="grpo"`, every pair has the same weight.
    """

    needs_reference = True
    dpo_beta = 0.1

    def select_samples(self, groups: list[Group]) -> list:
        rewarded = ([sample for sample in group.samples if sample.reward is not None] for group in groups)
        ranked = [sorted(samples, key=lambda sample: sample.reward) for samples in rewarded if samples]
        return [[samples[-1], samples[0]] for samples in ranked if samples[-1].reward > samples[0].reward]

    def token_loss(self, batch: MicroBatch) -> torch.Tensor:
        chosen, rejected = (batch.logprobs - batch.ref_logprobs).sum(-1).view(-1, 2).T  # each pair is two rows
        self.log_metric("dpo/accuracy", chosen > rejected)
        losses = -torch.nn.functional.logsigmoid(self.dpo_beta * (chosen - rejected))
        losses = losses * batch.mask.any(-1).view(-1, 2).all(-1)  # `mask_truncated_completions` may mask either side
        return losses.repeat_interleave(2).unsqueeze(-1).expand_as(batch.logprobs)


if __name__ == "__main__":
    run_training(OnlineDPOTrainer, GRPOConfig, output_dir="outputs/online_dpo", num_generations=2, loss_type="grpo")
