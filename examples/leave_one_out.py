"""A new algorithm that changes the advantage: REINFORCE with a leave-one-out baseline (RLOO).

python -m examples.leave_one_out
"""

import torch

from examples.demo import run_demo
from umbel import Group, GRPOTrainer


class LeaveOneOutTrainer(GRPOTrainer):
    """Compares each completion with the mean of the others in its group, which makes the gradient unbiased."""

    def compute_advantages(self, groups: list[Group]) -> torch.Tensor:
        rewards = torch.stack([group.rewards for group in groups])  # NaN where no reward function applied
        others = (~rewards.isnan()).sum(-1, keepdim=True) - 1
        baseline = (rewards.nansum(-1, keepdim=True) - rewards) / others
        return (rewards - baseline).nan_to_num(0.0)


if __name__ == "__main__":
    run_demo(LeaveOneOutTrainer, output_dir="outputs/leave_one_out")
