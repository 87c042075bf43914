"""The module path under which earlier checkpoints pickled this config in `training_args.bin`."""

from umbel.trainers.grpo.config import GRPOConfig  # noqa: F401
from umbel.trainers.rollout.config import _Derived  # noqa: F401
