"""The path under which earlier checkpoints pickled this config, in `training_args.bin`."""

from umbel.config.base import BaseConfig  # noqa: F401
