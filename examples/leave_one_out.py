"""A new algorithm that changes the advantage: REINFORCE with a leave-one-out baseline (RLOO).

It takes the arguments of `umbel grpo`:

accelerate launch examples/leave_one_out.py --model_name_or_path MODEL --dataset_name DATA --reward_funcs REWARD
"""

import torch

from umbel import Group, GRPOConfig, GRPOTrainer
from umbel.scripts import run_training


class LeaveOneOutTrainer(GRPOTrainer):
    """Compares each completion with the mean of the others in its group, which makes the gradient unbiased."""

    def compute_advantages(self, groups: list[Group]) -> torch.Tensor:
        rewards = torch.stack([group.rewards for group in groups])  # NaN where no reward function applied
        others = (~rewards.isnan()).sum(-1, keepdim=True) - 1
        baseline = (rewards.nansum(-1, keepdim=True) - rewards) / others
        return (rewards - baseline).nan_to_num(0.0)


if __name__ == "__main__":
    run_training(LeaveOneOutTrainer, GRPOConfig, output_dir="outputs/leave_one_out")
