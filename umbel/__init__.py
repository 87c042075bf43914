"""Reinforcement learning for language models that computes each prompt once."""

from umbel import losses
from umbel.rewards import RewardError
from umbel.trainers.evaluation import RolloutPrediction
from umbel.trainers.grpo import GRPOTrainer
from umbel.trainers.grpo_config import GRPOConfig
from umbel.types import Completion, Group, MicroBatch, Prompt, Sample

__all__ = [
    "Completion",
    "GRPOConfig",
    "GRPOTrainer",
    "Group",
    "MicroBatch",
    "Prompt",
    "RewardError",
    "RolloutPrediction",
    "Sample",
    "losses",
]
