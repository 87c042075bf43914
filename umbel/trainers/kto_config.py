"""The module path under which earlier checkpoints pickled this config in `training_args.bin`."""

from umbel.trainers.kto.config import KTOConfig  # noqa: F401
