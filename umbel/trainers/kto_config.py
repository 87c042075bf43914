"""A re-export that lets older checkpoints load, because their `training_args.bin` pickles this module path."""

from umbel.trainers.kto.config import KTOConfig  # noqa: F401
