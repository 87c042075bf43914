"""Group relative policy optimisation."""

from umbel.trainers.grpo.trainer import GRPOTrainer

__all__ = ["GRPOTrainer"]
