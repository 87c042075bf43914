"""The path under which earlier checkpoints pickled this config, in `training_args.bin`."""

from umbel.trainers.grpo.config import GRPOConfig, _Derived  # noqa: F401
