"""The built-in reward functions, and the code that runs reward functions and reward models."""

from umbel.rewards.accuracy import accuracy_reward, get_cosine_scaled_reward, reasoning_accuracy_reward
from umbel.rewards.faults import RewardError
from umbel.rewards.form import get_repetition_penalty_reward, get_soft_overlong_punishment, think_format_reward
from umbel.rewards.judges import GroupJudge, RubricJudge

__all__ = [
    "GroupJudge",
    "RewardError",
    "RubricJudge",
    "accuracy_reward",
    "get_cosine_scaled_reward",
    "get_repetition_penalty_reward",
    "get_soft_overlong_punishment",
    "reasoning_accuracy_reward",
    "think_format_reward",
]
