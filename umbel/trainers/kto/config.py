"""The options of `KTOTrainer`."""

import math
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from umbel.config.base import BaseConfig
from umbel.config.options import COUNT, POSITIVE, Rule, option, warn_if_set
from umbel.config.sampling import SamplingConfig
from umbel.losses.kto import KTOLossType
from umbel.trainers.preference.config import PreferenceConfig


@dataclass
class KTOConfig(SamplingConfig, PreferenceConfig):
    """The options of `KTOTrainer`.

    It has the names and defaults of TRL's `KTOConfig`, and also the sampling options.
    """

    _also_served: ClassVar[tuple[tuple[str, Any], ...]] = (("train_sampling_strategy", "sequential"),)
    _fixed_once_built = SamplingConfig._fixed_once_built | PreferenceConfig._fixed_once_built | {"generate_during_eval"}
    _fixed_while_training = SamplingConfig._fixed_while_training | {"num_generations"}

    loss_type: KTOLossType = option(
        "kto",
        "The loss. 'kto' is the loss of the KTO paper, whose KL baseline is estimated from mismatched prompts and "
        "completions. 'apo_zero_unpaired' has no baseline, and so skips the forward passes for that estimate.",
    )
    desirable_weight: float = option(
        1.0, "The weight of the loss on rows that are labeled desirable. Use it to balance unequal classes.", POSITIVE
    )
    undesirable_weight: float = option(
        1.0, "The weight of the loss on rows that are labeled undesirable. Use it to balance unequal classes.", POSITIVE
    )
    max_length: int | None = option(
        1024,
        "The maximum number of tokens in a prompt and its completion together. A longer sequence keeps its first "
        "tokens.",
        COUNT,
    )
    disable_dropout: bool = option(
        True, "Whether to disable dropout in the training pass. Sampling never uses dropout."
    )

    generate_during_eval: bool = option(
        False, "Whether to sample and log completions for the first batch of evaluation prompts at each evaluation."
    )
    num_generations: int = option(
        1,
        "The number of completions to sample for each prompt in online KTO, that is, when the trainer has "
        "`reward_funcs`.",
        COUNT,
    )
    reward_threshold: float = option(
        0.5,
        "The lowest reward at which online KTO labels a sampled completion desirable.",
        Rule(math.isfinite, "finite"),
    )

    dataset_num_proc: int | None = option(
        None, "Accepted for compatibility with TRL, and ignored. Rows are tokenized as they are used."
    )
    use_liger_loss: bool = option(
        False, "Accepted for compatibility with TRL, and ignored. The loss is always fused with the LM head."
    )

    def require_inputs(self, is_online: bool) -> None:
        """Check the options that depend on whether the trainer has reward functions."""
        size = self.requests_at_once
        if is_online and self.precompute_ref_log_probs:
            raise ValueError("Sampled completions are not known ahead of time. Turn `precompute_ref_log_probs` off.")
        if is_online and size % self.num_generations:
            raise ValueError(
                f"A step of {size} completions must divide into groups of `num_generations` = {self.num_generations}. "
                "Change that, or the batch size."
            )
        if not is_online:
            warn_if_set(
                self, ["num_generations", "reward_threshold", "log_completions", "max_staleness"], "`reward_funcs`"
            )
        if not is_online and not self.generate_during_eval:
            sampling = {field.name for field in fields(SamplingConfig)} - {field.name for field in fields(BaseConfig)}
            of_prompts = {"chat_template_kwargs", "max_prompt_length", "max_image_pixels"}
            unused = sampling - of_prompts - {"log_completions", "max_staleness"}
            warn_if_set(self, sorted(unused), "`reward_funcs` or `generate_during_eval=True`")

    @property
    def logs_completions(self) -> bool:
        return self.log_completions or self.generate_during_eval

    @property
    def prompts_per_step(self) -> int:
        """The number of prompts in one optimizer step of online KTO."""
        return self.requests_at_once // self.num_generations

    @property
    def reshuffles(self) -> bool:
        """Whether the rows are shuffled again in each epoch.

        Precomputed reference log-probabilities cover one fixed set of mismatched pairs, so with them every epoch has
        the same order.
        """
        fixes_pairs = self.precompute_ref_log_probs and self.loss_type == "kto"
        return not fixes_pairs and self.train_sampling_strategy != "sequential"
