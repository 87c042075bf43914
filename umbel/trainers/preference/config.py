"""The options that DPO and KTO share."""

from dataclasses import dataclass

from umbel.config.base import BaseConfig
from umbel.config.options import COUNT, POSITIVE, needing, option

_PRECOMPUTED = needing("precompute_ref_log_probs")


@dataclass
class PreferenceConfig(BaseConfig):
    """How the policy is held to its reference. A config names this as its last base."""

    _fixed_once_built = BaseConfig._fixed_once_built | {
        *("precompute_ref_log_probs", "precompute_ref_batch_size", "precompute_ref_cache_dir")
    }

    beta: float = option(0.1, "Scales the log-ratio. Higher keeps the policy nearer its reference.", POSITIVE)
    precompute_ref_log_probs: bool = option(False, "Score all rows under the reference at the start, and then free it.")
    precompute_ref_batch_size: int | None = option(
        None, "Rows in each of those passes. By default, `per_device_train_batch_size`.", COUNT, _PRECOMPUTED
    )
    precompute_ref_cache_dir: str | None = option(
        None, "Where those scores are kept for later runs. By default, in `output_dir`.", needs=_PRECOMPUTED
    )

    def check(self) -> None:
        super().check()
        if self.precompute_ref_log_probs and self.sync_ref_model:
            raise ValueError("A precomputed reference cannot move. Turn `sync_ref_model` or the precomputing off.")
