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
    """TRL's `KTOConfig`, by the same names and defaults, and the options of sampling."""

    _also_served: ClassVar[tuple[tuple[str, Any], ...]] = (("train_sampling_strategy", "sequential"),)
    _fixed_once_built = SamplingConfig._fixed_once_built | PreferenceConfig._fixed_once_built | {"generate_during_eval"}
    _fixed_while_training = SamplingConfig._fixed_while_training | {"num_generations"}

    loss_type: KTOLossType = option("kto", "'apo_zero_unpaired' has no baseline, and so needs no mismatched pairs.")
    desirable_weight: float = option(1.0, "The weight of a desirable row.", POSITIVE)
    undesirable_weight: float = option(1.0, "The weight of an undesirable row.", POSITIVE)
    max_length: int | None = option(1024, "Prompt and completion together keep only their first tokens.", COUNT)
    disable_dropout: bool = option(True, "Turn the model's dropout off in the training pass too.")

    generate_during_eval: bool = option(False, "At each evaluation, log completions of the first held-out prompts.")
    num_generations: int = option(1, "In online KTO, the completions for each prompt.", COUNT)
    reward_threshold: float = option(
        0.5, "In online KTO, a completion is desirable if its reward is at least this.", Rule(math.isfinite, "finite")
    )

    dataset_num_proc: int | None = option(None, "Accepted for TRL's sake. Rows are tokenised as they are used.")
    use_liger_loss: bool = option(False, "Accepted for TRL's sake. The loss is always fused.")
    activation_offloading: bool = option(
        False, "Not supported.", refused="Lower `max_tokens_per_microbatch`, and keep `gradient_checkpointing` on."
    )

    def require_inputs(self, is_online: bool) -> None:
        """Check the options that depend on whether the trainer has reward functions."""
        size = self.requests_at_once
        if is_online and self.precompute_ref_log_probs:
            raise ValueError("Sampled completions are not known ahead. Turn `precompute_ref_log_probs` off.")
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
        """In online KTO."""
        return self.requests_at_once // self.num_generations

    @property
    def reshuffles(self) -> bool:
        """A precomputed reference must know the mismatched pairs ahead, so every epoch then has the same order."""
        fixes_pairs = self.precompute_ref_log_probs and self.loss_type == "kto"
        return not fixes_pairs and self.train_sampling_strategy != "sequential"
