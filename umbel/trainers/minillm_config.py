"""The module path under which earlier checkpoints pickled this config in `training_args.bin`."""

from umbel.trainers.minillm.config import MiniLLMConfig  # noqa: F401
