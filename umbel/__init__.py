"""Reinforcement learning for language models that computes each prompt once."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from umbel import losses
    from umbel.generation import EngineError
    from umbel.rewards import RewardError
    from umbel.trainers.evaluation import RolloutPrediction
    from umbel.trainers.grpo import GRPOTrainer
    from umbel.trainers.grpo_config import GRPOConfig
    from umbel.types import Completion, Group, MicroBatch, Prompt, Sample

__all__ = [
    "Completion",
    "EngineError",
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

# Names load on first use, so that the command line, and `umbel.losses` alone, do not wait for transformers.
_MODULES = {
    "EngineError": "generation",
    "GRPOConfig": "trainers.grpo_config",
    "GRPOTrainer": "trainers.grpo",
    "RewardError": "rewards",
    "RolloutPrediction": "trainers.evaluation",
    **dict.fromkeys(["Completion", "Group", "MicroBatch", "Prompt", "Sample"], "types"),
}

if not TYPE_CHECKING:  # or type checkers would accept any name

    def __getattr__(name: str) -> Any:
        if name == "losses":
            return importlib.import_module("umbel.losses")
        if name in _MODULES:
            return getattr(importlib.import_module(f"umbel.{_MODULES[name]}"), name)
        raise AttributeError(f"module 'umbel' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
