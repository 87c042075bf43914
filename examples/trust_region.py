"""A new algorithm that changes the loss: a trust region on each token's probability, in place of one on its ratio.

It takes the arguments of `umbel grpo`:

accelerate launch examples/trust_region.py --model_name_or_path MODEL --dataset_name DATA --reward_funcs REWARD
"""

import torch

from umbel import GRPOConfig, GRPOTrainer, MicroBatch
from umbel.scripts import run_training


class TrustRegionTrainer(GRPOTrainer):
    """Stops pushing a token once its probability has moved by `radius` in the advantage's direction.

    A clipped ratio stops a rare token after a tiny change, and lets a likely one move far. This treats both alike.
    """

    radius = 0.1

    def token_loss(self, batch: MicroBatch) -> torch.Tensor:
        moved = batch.logprobs.detach().exp() - batch.old_logprobs.exp()
        outside = moved * batch.advantages.sign() > self.radius
        self.log_metric("trust_region/outside", outside, batch.mask)
        ratio = (batch.logprobs - batch.old_logprobs).exp()
        return torch.where(outside, 0.0, -ratio * batch.advantages)


if __name__ == "__main__":
    # A trust region has work to do only when a rollout is used more than once.
    run_training(TrustRegionTrainer, GRPOConfig, output_dir="outputs/trust_region", num_iterations=2)
