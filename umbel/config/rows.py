"""The options of the trainers that read complete texts from a dataset and do not sample."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from umbel.config.base import BaseConfig
from umbel.config.options import COUNT, option
from umbel.data.images import MOST_PIXELS


@dataclass
class RowConfig(BaseConfig):
    """The options that `SFTConfig`, `DPOConfig` and `RewardConfig` share."""

    _also_served: ClassVar[tuple[tuple[str, Any], ...]] = (("train_sampling_strategy", "sequential"),)
    _fixed_while_training = BaseConfig._fixed_while_training | {
        *("max_length", "truncation_mode", "chat_template_kwargs", "max_image_pixels")
    }

    max_length: int | None = option(
        1024,
        "The maximum number of tokens in a sequence, including its prompt. Longer sequences are truncated. With None, "
        "the limit is the model's context length.",
        COUNT,
    )
    truncation_mode: Literal["keep_start", "keep_end"] = option(
        "keep_start",
        "Whether a sequence that is longer than `max_length` keeps its first tokens ('keep_start') or its last "
        "('keep_end').",
    )
    chat_template_kwargs: dict[str, Any] | str | None = option(
        None, "Extra keyword arguments for the tokenizer's `apply_chat_template`, such as `enable_thinking`."
    )
    max_image_pixels: int = option(
        MOST_PIXELS,
        "The maximum number of pixels in an image. A larger image raises an error before it is decoded.",
        COUNT,
    )

    padding_free: bool = option(
        False,
        "Accepted for compatibility with TRL, and ignored. Batches are always unpadded if the model supports that.",
    )
    pad_token: str | None = option(
        None, "Accepted for compatibility with TRL, and ignored. Umbel needs no padding token."
    )
    dataset_num_proc: int | None = option(
        None, "Accepted for compatibility with TRL, and ignored. Rows are tokenized in the training process."
    )

    @property
    def shuffle_seed(self) -> int | None:
        return None if self.train_sampling_strategy == "sequential" else super().shuffle_seed


@dataclass
class TemplateConfig(RowConfig):
    """The options with which `SFTConfig` and `RewardConfig` change the tokenizer."""

    _fixed_once_built = RowConfig._fixed_once_built | {"chat_template_path", "eos_token"}

    chat_template_path: str | None = option(
        None,
        "The path of a Jinja file to use as the chat template, or the name or path of a tokenizer whose chat template "
        "and special tokens are copied.",
    )
    eos_token: str | None = option(None, "The token that ends a text. The default is the tokenizer's EOS token.")
