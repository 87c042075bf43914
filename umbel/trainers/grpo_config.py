"""A re-export that lets older checkpoints load, because their `training_args.bin` pickles this module path."""

from umbel.trainers.grpo.config import GRPOConfig  # noqa: F401
from umbel.trainers.rollout.config import _Derived  # noqa: F401
