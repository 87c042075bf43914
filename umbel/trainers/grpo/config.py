"""The options of `GRPOTrainer`."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, fields

from umbel.config.options import (
    FRACTION,
    NON_NEGATIVE,
    POSITIVE,
    Rule,
    needing,
    option,
    require_choice,
)
from umbel.losses.advantages import Aggregation
from umbel.losses.correction import CorrectionMode
from umbel.losses.importance import RatioLevel, WeightLevel
from umbel.losses.reduction import LossType
from umbel.trainers.rollout.config import RolloutConfig


def _with_loss(*names: str) -> Rule:
    return Rule(lambda config: config.loss_type in names, f"a `loss_type` of {' or '.join(map(repr, names))}")


_CLIPPED = ("dapo", "grpo", "dr_grpo", "bnpo", "luspo")
_WEIGHTED = needing("importance_weighted_advantages")
_ADAPTIVE = needing("use_adaptive_entropy")
_CORRECTED = Rule(lambda c: c.corrects_engine, "`use_vllm=True` and `vllm_importance_sampling_correction=True`")


@dataclass
class GRPOConfig(RolloutConfig):
    """TRL's `GRPOConfig`, by the same names and defaults, and Umbel's own options."""

    _fixed_once_built = RolloutConfig._fixed_once_built | {"cast_lm_head_to_fp32", "vllm_importance_sampling_cap"}

    # Advantages
    multi_objective_aggregation: Aggregation = option(
        "sum_then_normalize", "Whether reward functions are standardised together, or each in its group first."
    )
    scale_rewards: str = option(
        "group",
        "Divide by the rewards' deviation in the 'group' (or True), in the rollout ('batch'), or by 'none' (or False).",
        needs=Rule(
            lambda config: config.multi_objective_aggregation == "sum_then_normalize",
            "`multi_objective_aggregation='sum_then_normalize'`",
        ),
    )
    importance_weighted_advantages: bool = option(
        False,
        "Re-estimate a stale group's baseline for the current policy. It has helped in none of our measurements.",
        needs=Rule(
            lambda config: config.reuses_rollouts or config.max_staleness,
            "samples from an earlier step: raise `generation_batch_size`, `num_iterations` or `max_staleness`",
        ),
    )
    importance_weight_clip: float | None = option(
        5.0, "Holds those weights within [1/c, c]. None leaves them.", Rule(lambda c: c >= 1, "at least 1"), _WEIGHTED
    )
    importance_weight_level: WeightLevel = option(
        "sequence", "Whether a completion's log-weight is the sum or the mean over its tokens.", needs=_WEIGHTED
    )
    turn_advantages: bool = option(False, "Give a turn no credit for the rewards of the turns before it.")
    gradient_filtering: bool = option(False, "Drop completions with a small advantage before any pass over them.")
    gradient_filtering_threshold: float = option(
        0.0, "The largest |advantage| that is dropped.", NON_NEGATIVE, needing("gradient_filtering")
    )

    # The policy loss
    loss_type: LossType = option("dapo", "The per-token surrogate, and how it is averaged over the step.")
    importance_sampling_level: RatioLevel = option(
        "token", "Whether the ratio is each token's own, or the geometric mean over its completion."
    )
    epsilon: float = option(0.2, "The ratio is clipped below at 1 − ε.", NON_NEGATIVE, _with_loss(*_CLIPPED))
    epsilon_high: float | None = option(
        None,
        "The ratio is clipped above at 1 + this, by default `epsilon`. For 'cispo', the cap itself, by default 5.",
        NON_NEGATIVE,
        _with_loss(*_CLIPPED, "cispo"),
    )
    delta: float | None = option(None, "Also caps the ratio for negative advantages.", POSITIVE, _with_loss(*_CLIPPED))
    sapo_temperature_pos: float = option(1.0, "SAPO's τ for positive advantages.", POSITIVE, _with_loss("sapo"))
    sapo_temperature_neg: float = option(1.05, "SAPO's τ for the others.", POSITIVE, _with_loss("sapo"))
    vespo_k_pos: float = option(2.0, "VESPO's k for advantages of 0 or more.", NON_NEGATIVE, _with_loss("vespo"))
    vespo_lambda_pos: float = option(3.0, "VESPO's λ for the same.", NON_NEGATIVE, _with_loss("vespo"))
    vespo_k_neg: float = option(3.0, "VESPO's k for negative advantages.", NON_NEGATIVE, _with_loss("vespo"))
    vespo_lambda_neg: float = option(2.0, "VESPO's λ for the same.", NON_NEGATIVE, _with_loss("vespo"))
    off_policy_mask_threshold: float | None = option(
        None, "Mask completions of negative advantage that have lost more nats a token than this.", NON_NEGATIVE
    )
    top_entropy_quantile: float = option(1.0, "Train on this share of the step's tokens, by entropy.", FRACTION)
    cast_lm_head_to_fp32: bool = option(False, "Compute logits in fp32, in sampling and in scoring.")

    # Regularisers
    beta: float = option(0.0, "The weight of the KL term. At 0, no reference is loaded.", NON_NEGATIVE)
    use_bias_correction_kl: bool = option(True, "Multiply the KL term by the importance ratio.")
    entropy_coef: float = option(0.0, "The weight of the entropy bonus, or its first value if adaptive.")
    use_adaptive_entropy: bool = option(False, "Give the bonus only while entropy is low, and adapt its weight.")
    entropy_target: float = option(0.2, "The entropy, in nats a token, that counts as low.", NON_NEGATIVE, _ADAPTIVE)
    entropy_coef_delta: float = option(0.005, "How far the weight moves in a step.", NON_NEGATIVE, _ADAPTIVE)
    entropy_coef_min: float = option(0.0, "The weight's lower bound.", needs=_ADAPTIVE)
    entropy_coef_max: float = option(1.0, "The weight's upper bound.", needs=_ADAPTIVE)

    # The engine correction
    vllm_importance_sampling_correction: bool = option(
        True, "Weight the loss by the trainer's probabilities over the engine's.", needs=needing("use_vllm")
    )
    vllm_importance_sampling_mode: CorrectionMode = option(
        "sequence_mask", "For each token or completion; truncated, or zeroed, outside the bounds.", needs=_CORRECTED
    )
    vllm_importance_sampling_clip_max: float | None = option(3.0, "That weight's upper bound.", POSITIVE, _CORRECTED)
    vllm_importance_sampling_clip_min: float | None = option(None, "Its lower bound.", NON_NEGATIVE, _CORRECTED)
    vllm_importance_sampling_cap: float | None = option(None, "The older name of the upper bound.", POSITIVE)

    # Parts of TRL that Umbel lacks
    log_completions_hub_repo: str | None = option(
        None, "Not supported.", refused="`log_completions` writes files in `output_dir`. Upload those."
    )

    def __post_init__(self) -> None:
        self.vllm_importance_sampling_clip_max = (
            self.vllm_importance_sampling_cap or self.vllm_importance_sampling_clip_max
        )
        super().__post_init__()

    def check(self) -> None:
        self.scale_rewards = {"true": "group", "false": "none"}.get(str(self.scale_rewards).lower(), self.scale_rewards)
        require_choice("scale_rewards", self.scale_rewards, ("group", "batch", "none"))
        super().check()
        if self.importance_sampling_level == "sequence" and self.loss_type in ("dapo", "dr_grpo", "bnpo", "cispo"):
            warnings.warn(
                f"With `importance_sampling_level='sequence'`, the {self.loss_type!r} loss still sums over tokens, so "
                "a completion weighs by its length. For GSPO as published, set `loss_type='grpo'`.",
                stacklevel=2,
            )
        if self.importance_weighted_advantages and self.num_iterations > 1:
            warnings.warn(
                "With `num_iterations` above 1, `importance_weighted_advantages` is known to slow learning or stop it: "
                "samples gain weight by being trained on, which drags their group's advantages down. Turn it off.",
                stacklevel=2,
            )
        low, high = self.vllm_importance_sampling_clip_min, self.vllm_importance_sampling_clip_max
        if low is not None and high is not None and low >= high:
            raise ValueError("`vllm_importance_sampling_clip_min` must be below `vllm_importance_sampling_clip_max`.")
        for name in ("dynamic_sampling", "importance_weighted_advantages"):
            if getattr(self, name) and self.num_generations == 1:
                raise ValueError(f"`{name}` compares completions of one prompt. Set `num_generations` to at least 2.")
        if self.turn_advantages and self.importance_weighted_advantages:
            raise ValueError(
                "Importance weights need one advantage for an episode. Turn `turn_advantages` or them off."
            )
        if self.turn_advantages and self.multi_objective_aggregation == "normalize_then_sum":
            raise ValueError("`turn_advantages` works on summed rewards. Leave `multi_objective_aggregation` as it is.")
        if self.loss_type == "dr_grpo" and self.max_completion_length is None:
            raise ValueError("The 'dr_grpo' loss divides by `max_completion_length`. Give it a value.")
        if self.entropy_coef_min > self.entropy_coef_max:
            raise ValueError("`entropy_coef_min` is above `entropy_coef_max`. Swap them.")

    def refuse(self, names: Iterable[str], remedy: str) -> None:
        """For a subclass's `check`: raise if any of these options, which its algorithm has no use for, is set."""
        defaults = {field.name: field.default for field in fields(self)}
        for name in names:
            if (value := getattr(self, name)) != defaults[name]:
                raise NotImplementedError(f"`{name}={value!r}` is not supported. {remedy}")

    @property
    def kl_loss_weight(self) -> float:
        """Of the loss's KL term. `beta` means something else to some algorithms."""
        return self.beta

    @property
    def uses_reference(self) -> bool:
        return self.beta > 0

    @property
    def learns_from_rewards(self) -> bool:
        return True

    @property
    def corrects_engine(self) -> bool:
        return self.use_vllm and self.vllm_importance_sampling_correction

    @property
    def scoring_temperature(self) -> float:
        return self.temperature

    @property
    def has_fp32_head(self) -> bool:
        return self.cast_lm_head_to_fp32
