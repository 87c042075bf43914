"""The options of `RewardTrainer`."""

from dataclasses import dataclass
from typing import Any, Literal

from umbel.config.options import COUNT, NON_NEGATIVE, option
from umbel.config.rows import TemplateConfig
from umbel.data.images import MOST_PIXELS


@dataclass
class RewardConfig(TemplateConfig):
    """The options of `RewardTrainer`, with the names and defaults of TRL's `RewardConfig`."""

    trains_classifier = True
    _fixed_once_built = TemplateConfig._fixed_once_built | {"max_length"}

    learning_rate: float = option(1e-4, "The initial learning rate of the optimizer.")
    center_rewards_coefficient: float | None = option(
        None,
        "The weight of a penalty on the squared sum of a pair's two rewards, which keeps the rewards centered on 0. A "
        "usual value is 0.01.",
        NON_NEGATIVE,
    )
    max_length: int | None = option(
        1024,
        "The maximum number of tokens in either side of a pair, including its prompt. Longer pairs are left out. With "
        "None, the limit is the model's context length.",
        COUNT,
    )
    disable_dropout: bool = option(True, "Whether to disable dropout in the model during training.")
    pad_token: str | None = option(
        None, "Not supported.", refused="Set `pad_token_id` in the model's config, which decides where it reads."
    )
    truncation_mode: Literal["keep_start", "keep_end"] = option(
        "keep_start", "Not supported.", refused="A pair that is longer than `max_length` is left out. Remove it."
    )
    chat_template_kwargs: dict[str, Any] | str | None = option(
        None,
        "Not supported.",
        refused="The saved reward model would be used without them. Put them in a template for `chat_template_path`.",
    )
    max_image_pixels: int = option(MOST_PIXELS, "Not supported.", refused="A reward model reads only text. Remove it.")
    router_aux_loss_coef: float | None = option(
        None, "Not supported.", refused="A sequence classifier has no load-balancing loss. Remove it."
    )
