"""Learning from completions that are marked desirable or undesirable."""

from umbel.trainers.kto.trainer import KTOTrainer

__all__ = ["KTOTrainer"]
