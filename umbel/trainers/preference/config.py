"""The options that DPO and KTO share."""

from dataclasses import dataclass

from umbel.config.base import BaseConfig
from umbel.config.options import COUNT, POSITIVE, needing, option

_PRECOMPUTED = needing("precompute_ref_log_probs")


@dataclass
class PreferenceConfig(BaseConfig):
    """The options of the reference model in DPO and KTO. A subclass must list this class as its last base."""

    _fixed_once_built = BaseConfig._fixed_once_built | {
        *("precompute_ref_log_probs", "precompute_ref_batch_size", "precompute_ref_cache_dir")
    }

    beta: float = option(
        0.1,
        "The factor β on the log-ratio of the policy to the reference model. A higher value keeps the policy closer to "
        "the reference model.",
        POSITIVE,
    )
    precompute_ref_log_probs: bool = option(
        False,
        "Whether to compute the reference model's log-probabilities for all rows before training, and then free the "
        "reference model.",
    )
    precompute_ref_batch_size: int | None = option(
        None,
        "The number of rows per device in each batch of `precompute_ref_log_probs`. The default is "
        "`per_device_train_batch_size`.",
        COUNT,
        _PRECOMPUTED,
    )
    precompute_ref_cache_dir: str | None = option(
        None,
        "The folder in which precomputed reference log-probabilities are cached for later runs. The default is a "
        "folder in `output_dir`.",
        needs=_PRECOMPUTED,
    )

    def check(self) -> None:
        super().check()
        if self.precompute_ref_log_probs and self.sync_ref_model:
            raise ValueError(
                "A precomputed reference cannot be updated. Turn `sync_ref_model` or `precompute_ref_log_probs` off."
            )
