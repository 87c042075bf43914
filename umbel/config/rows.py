"""The options of the trainers that read whole texts from a data set, and sample nothing."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from umbel.config.base import BaseConfig
from umbel.config.options import COUNT, option
from umbel.data.images import MOST_PIXELS


@dataclass
class RowConfig(BaseConfig):
    """What `SFTConfig` and `DPOConfig` share."""

    _also_served: ClassVar[tuple[tuple[str, Any], ...]] = (("train_sampling_strategy", "sequential"),)
    _fixed_while_training = BaseConfig._fixed_while_training | {
        *("max_length", "truncation_mode", "chat_template_kwargs", "max_image_pixels")
    }

    max_length: int | None = option(1024, "The most tokens in a sequence. None leaves the model's context.", COUNT)
    truncation_mode: Literal["keep_start", "keep_end"] = option("keep_start", "Which part of a longer one is kept.")
    chat_template_kwargs: dict[str, Any] | str | None = option(None, "Keywords for `apply_chat_template`.")
    max_image_pixels: int = option(MOST_PIXELS, "An image with more is refused before it is decoded.", COUNT)

    padding_free: bool = option(False, "Accepted for TRL's sake. Batches have no padding wherever the model allows.")
    pad_token: str | None = option(None, "Accepted for TRL's sake. No token is needed to pad with.")
    dataset_num_proc: int | None = option(None, "Accepted for TRL's sake. Rows are tokenised in this process.")
    activation_offloading: bool = option(
        False, "Not supported.", refused="Lower `max_tokens_per_microbatch`, and keep `gradient_checkpointing` on."
    )

    @property
    def shuffle_seed(self) -> int | None:
        return None if self.train_sampling_strategy == "sequential" else super().shuffle_seed
