"""An example of a custom loss: a trust region on each token's probability, instead of on its importance ratio.

This script takes the same arguments as `umbel grpo`:

accelerate launch examples/trust_region.py --model_name_or_path MODEL --dataset_name DATA --reward_funcs REWARD
"""

import torch

from umbel import GRPOConfig, GRPOTrainer, MicroBatch
from umbel.scripts import run_training


class TrustRegionTrainer(GRPOTrainer):
    """A trainer that gives a token no loss once its probability has moved by `radius` in its advantage's direction.

    Ratio clipping stops a rare token after a tiny change in probability, and lets a likely token move far. This rule
    treats both the same.
    """

    radius = 0.1

    def token_loss(self, batch: MicroBatch) -> torch.Tensor:
        moved = batch.logprobs.detach().exp() - batch.old_logprobs.exp()
        outside = moved * batch.advantages.sign() > self.radius
        self.log_metric("trust_region/outside", outside, batch.mask)
        ratio = (batch.logprobs - batch.old_logprobs).exp()
        return torch.where(outside, 0.0, -ratio * batch.advantages)


if __name__ == "__main__":
    # The trust region has an effect only when a rollout is used more than once.
    run_training(TrustRegionTrainer, GRPOConfig, output_dir="outputs/trust_region", num_iterations=2)
