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
    """The options of `MiniLLMTrainer`: those of `GRPOConfig`, and those that set how the student learns."""

    _fixed_once_built = GRPOConfig._fixed_once_built | {"teacher_model_init_kwargs"}

    teacher_model_init_kwargs: dict[str, Any] | str | None = option(
        None,
        "Keyword arguments for `from_pretrained`, used when the teacher is given as a name or a path. Unless they set "
        "a dtype, the teacher loads in the compute dtype.",
    )
    disable_dropout: bool = option(
        True, "Whether to disable dropout in the training pass. Sampling never uses dropout."
    )
    rkl_advantage: bool = option(
        True,
        "Whether to add a reverse-KL return to each token's advantage. The return is the discounted sum of log "
        "p(teacher) − log p(student) over the rest of the completion.",
    )
    single_step_decomposition: bool = option(
        True,
        "Whether to add the exact reverse KL at each token, over the whole vocabulary, to the loss. The return of "
        "`rkl_advantage` then starts at the next token.",
    )
    kd_temperature: float = option(
        1.0,
        "The temperature of both the teacher and the student in `rkl_advantage` and `single_step_decomposition`.",
        POSITIVE,
    )
    gamma: float = option(
        0.0,
        "The discount factor for later tokens in the return of `rkl_advantage`. The MiniLLM paper uses 1.",
        FRACTION,
        _ADVANTAGE,
    )
    length_normalization: bool = option(
        True,
        "Whether to divide the return of `rkl_advantage` by the sum of its discount factors, so that it does not grow "
        "with the completion's length.",
        needs=_ADVANTAGE,
    )
    on_policy_logq: bool = option(
        False,
        "Whether `rkl_advantage` uses the log-probabilities of the current student, instead of those of the student "
        "that sampled the completion. They differ only for completions from an earlier step.",
        needs=_ADVANTAGE,
    )
    teacher_mixed_alpha: float = option(
        0.0,
        "The teacher's weight α when tokens are sampled from the mixture α × teacher + (1 − α) × student. The MiniLLM "
        "paper uses 0.2.",
        Rule(lambda alpha: 0 <= alpha < 1, "at least 0 and below 1"),
    )
    pretrain_loss_coef: float = option(
        1.0, "The weight of the language-modeling loss on the trainer's `pretrain_dataset`.", NON_NEGATIVE
    )
    pretrain_batch_size: int | None = option(
        None,
        "The number of texts from `pretrain_dataset` in each optimizer step. The default is the number of completions "
        "in a step.",
        COUNT,
    )
    pretrain_max_length: int = option(
        512,
        "The maximum number of tokens in a text from `pretrain_dataset`. A longer text keeps its first tokens.",
        COUNT,
    )

    def check(self) -> None:
        self.refuse(["sampling_mask_replay"], "The teacher is compared over the whole vocabulary. Remove it.")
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
                "`teacher_mixed_alpha` runs the teacher at every decoding step, which neither vLLM nor continuous "
                "batching can do. Set it to 0, or sample with the default backend."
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
        """Check the options that depend on the trainer's other arguments."""
        for name in ("gradient_filtering", "dynamic_sampling", "importance_weighted_advantages"):
            if getattr(self, name) and not has_rewards:
                raise ValueError(f"`{name}` needs rewards, and there are none. Pass `reward_funcs`, or turn it off.")
        if has_rollout_func and self.teacher_mixed_alpha:
            raise ValueError("`rollout_func` does its own sampling, so the teacher cannot be mixed in. Remove either.")
        if not has_texts:
            warn_if_set(
                self, ["pretrain_loss_coef", "pretrain_batch_size", "pretrain_max_length"], "`pretrain_dataset`"
            )
