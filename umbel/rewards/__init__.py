"""Running reward functions and reward models."""

from umbel.rewards.models import RewardModel
from umbel.rewards.runner import RewardError, RewardRunner

__all__ = ["RewardError", "RewardModel", "RewardRunner"]
