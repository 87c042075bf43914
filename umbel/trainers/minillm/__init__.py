"""On-policy distillation."""

from umbel.trainers.minillm.trainer import MiniLLMTrainer

__all__ = ["MiniLLMTrainer"]
