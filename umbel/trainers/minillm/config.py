"""The options of `MiniLLMTrainer`."""

from dataclasses import dataclass
from typing import Any

from umbel.config.options import (
    COUNT,
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Rule,
    needing,
    option,
    warn_if_set,
)
from umbel.trainers.grpo.config import GRPOConfig

_ADVANTAGE = needing("rkl_advantage")


@dataclass
class MiniLLMConfig(GRPOConfig):
    """`GRPOConfig`, and how the student learns from its teacher."""

    _fixed_once_built = GRPOConfig._fixed_once_built | {"teacher_model_init_kwargs"}

    teacher_model_init_kwargs: dict[str, Any] | str | None = option(
        None,
        "Keywords for `from_pretrained` when the teacher is given by name. It loads in the precision of computing.",
    )
    disable_dropout: bool = option(True, "Turn the model's dropout off in the training pass too.")
    rkl_advantage: bool = option(True, "Add the discounted log-ratio of teacher to student to each token's advantage.")
    single_step_decomposition: bool = option(True, "Add each token's exact reverse KL to the loss.")
    kd_temperature: float = option(1.0, "Divides both models' logits in those two terms.", POSITIVE)
    gamma: float = option(0.0, "The discount on later tokens. The paper has 1.", FRACTION, _ADVANTAGE)
    length_normalization: bool = option(True, "Divide that return by the sum of its discounts.", needs=_ADVANTAGE)
    on_policy_logq: bool = option(
        False, "Take the log-ratio from the current student, not from the one that sampled.", needs=_ADVANTAGE
    )
    teacher_mixed_alpha: float = option(
        0.0,
        "The teacher's share in the distribution that is sampled from. The paper has 0.2.",
        Rule(lambda alpha: 0 <= alpha < 1, "at least 0 and below 1"),
    )
    pretrain_loss_coef: float = option(
        1.0, "The weight of the language-modelling loss on `pretrain_dataset`.", NON_NEGATIVE
    )
    pretrain_batch_size: int | None = option(None, "Its texts in a step. By default, one for each completion.", COUNT)
    pretrain_max_length: int = option(512, "A longer text keeps only its first tokens.", COUNT)

    def check(self) -> None:
        super().check()
        if not self.rkl_advantage and not self.single_step_decomposition:
            raise ValueError(
                "With `rkl_advantage` and `single_step_decomposition` both off, the teacher teaches nothing. Turn one "
                "on, or use `GRPOTrainer`."
            )
        has_returns = self.rkl_advantage and (self.gamma or not self.single_step_decomposition)
        if has_returns and self.importance_sampling_level == "sequence":
            raise ValueError(
                "One ratio for a whole completion would average away each token's own return. Leave "
                "`importance_sampling_level` at 'token', or turn `rkl_advantage` off."
            )
        if self.teacher_mixed_alpha and (self.use_vllm or self.use_transformers_continuous_batching):
            raise ValueError(
                "`teacher_mixed_alpha` runs the teacher in step with the student, which neither vLLM nor continuous "
                "batching can do. Set it to 0, or sample with the default back end."
            )
        if self.teacher_mixed_alpha and self.repetition_penalty != 1:
            raise ValueError(
                "A mixture has no logits for `repetition_penalty` to act on. Remove it, or `teacher_mixed_alpha`."
            )

    @property
    def teacher_temperature(self) -> float:
        return self.kd_temperature

    @property
    def teacher_load_options(self) -> dict[str, Any]:
        return dict(self.teacher_model_init_kwargs or {})  # type: ignore[arg-type]

    @property
    def teacher_share(self) -> float:
        return self.teacher_mixed_alpha

    def require_inputs(self, has_rewards: bool, has_texts: bool, has_rollout_func: bool) -> None:
        """Check the options that depend on what else the trainer is given."""
        for name in ("gradient_filtering", "dynamic_sampling", "importance_weighted_advantages"):
            if getattr(self, name) and not has_rewards:
                raise ValueError(f"`{name}` goes by rewards, and there are none. Pass `reward_funcs`, or turn it off.")
        if has_rollout_func and self.teacher_mixed_alpha:
            raise ValueError("`rollout_func` does its own sampling, so the teacher cannot be mixed in. Remove either.")
        if not has_texts:
            warn_if_set(
                self, ["pretrain_loss_coef", "pretrain_batch_size", "pretrain_max_length"], "`pretrain_dataset`"
            )
