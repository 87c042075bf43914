"""The options of `GRPOTrainer`."""

import math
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
from umbel.generation.protocol import MOST_TOP_LOGPROBS
from umbel.losses.advantages import Aggregation
from umbel.losses.correction import CorrectionMode
from umbel.losses.importance import RatioLevel, WeightEstimator, WeightLevel
from umbel.losses.reduction import LossType
from umbel.trainers.rollout.config import RolloutConfig


def _with_loss(*names: str) -> Rule:
    return Rule(lambda config: config.loss_type in names, f"a `loss_type` of {' or '.join(map(repr, names))}")


_CLIPPED = ("dapo", "grpo", "dr_grpo", "bnpo", "luspo")
_WEIGHTED = needing("importance_weighted_advantages")
_ADAPTIVE = needing("use_adaptive_entropy")
INEXACT = Rule(lambda c: c.use_vllm or c.kv_cache_dtype == "int8", "`use_vllm=True` or `kv_cache_dtype='int8'`")
_CORRECTED = Rule(lambda c: c.corrects_engine, f"`vllm_importance_sampling_correction=True`, and {INEXACT.words}")


@dataclass
class GRPOConfig(RolloutConfig):
    """The options of `GRPOTrainer`: those of TRL's `GRPOConfig` with the same names and defaults, and Umbel's own."""

    _fixed_once_built = RolloutConfig._fixed_once_built | {
        "cast_lm_head_to_fp32",
        "vllm_importance_sampling_cap",
        "sampling_mask_replay",
    }

    # Advantages
    multi_objective_aggregation: Aggregation = option(
        "sum_then_normalize",
        "How several reward functions are combined. 'sum_then_normalize' computes advantages from their weighted sum. "
        "'normalize_then_sum' first standardizes each function's rewards within the group, and then standardizes their "
        "weighted sum over the generation batch.",
    )
    scale_rewards: str = option(
        "group",
        "How advantages are scaled. 'group' (or True) divides by the standard deviation of the rewards in the prompt's "
        "group, and 'batch' by that in the whole generation batch. 'none' (or False) does not divide.",
        needs=Rule(
            lambda config: config.multi_objective_aggregation == "sum_then_normalize",
            "`multi_objective_aggregation='sum_then_normalize'`",
        ),
    )
    importance_weighted_advantages: bool = option(
        False,
        "Whether to recompute a group's baseline as an importance-weighted mean when its completions come from an "
        "earlier policy. In most of Umbel's measurements, this did not improve learning.",
        needs=Rule(
            lambda config: config.reuses_rollouts or config.max_staleness,
            "samples from an earlier step: raise `generation_batch_size`, `num_iterations` or `max_staleness`",
        ),
    )
    importance_weight_estimator: WeightEstimator = option(
        "self_normalized",
        "The baseline of `importance_weighted_advantages`. 'self_normalized' divides the weights by their sum in the "
        "group. 'unnormalized' is the estimator of DASH's authors, which is the group's mean of weight × reward. With "
        "it, `scale_rewards='group'` divides by the standard deviation of those products.",
        needs=_WEIGHTED,
    )
    importance_weight_clip: float | None = option(
        5.0,
        "The bound c for the weights of the 'self_normalized' `importance_weight_estimator`, which are clamped to "
        "[1/c, c]. None does not clamp them.",
        Rule(lambda c: c >= 1, "at least 1"),
        _WEIGHTED,
    )
    importance_weight_clip_max: float = option(
        2.0,
        "The upper bound on the weights of the 'unnormalized' `importance_weight_estimator`. They have no lower bound.",
        Rule(lambda c: 1 <= c < math.inf, "at least 1, and finite"),
        Rule(lambda c: c.weighs_rewards, f"{_WEIGHTED.words} and `importance_weight_estimator='unnormalized'`"),
    )
    importance_weight_level: WeightLevel = option(
        "sequence",
        "Whether a completion's log-weight in `importance_weighted_advantages` is the sum ('sequence') or the mean "
        "('token_mean') of its tokens' log-ratios.",
        needs=_WEIGHTED,
    )
    turn_advantages: bool = option(
        False,
        "Whether each turn of an episode gets its own advantage, which excludes the rewards of earlier turns. By "
        "default, all turns share the episode's advantage.",
    )
    gradient_filtering: bool = option(
        False,
        "Whether to skip the forward and backward passes of completions whose absolute advantage is at most "
        "`gradient_filtering_threshold`, as in DASH.",
    )
    gradient_filtering_threshold: float = option(
        0.0,
        "The largest absolute advantage at which `gradient_filtering` drops a completion.",
        NON_NEGATIVE,
        needing("gradient_filtering"),
    )

    # The policy loss
    loss_type: LossType = option(
        "dapo",
        "The policy loss, which sets both the per-token objective and how it is averaged over an optimizer step. "
        "'dapo' is the clipped objective, averaged over all tokens of the step. 'grpo' averages within each completion "
        "first. docs/grpo.md gives the formula of each.",
    )
    importance_sampling_level: RatioLevel = option(
        "token",
        "Whether the importance ratio is computed for each 'token', or once for each 'sequence' as the geometric mean "
        "of its tokens' ratios, as in GSPO.",
    )
    epsilon: float = option(
        0.2,
        "The clipping range ε of the importance ratio. The lower bound is 1 − ε.",
        NON_NEGATIVE,
        _with_loss(*_CLIPPED),
    )
    epsilon_high: float | None = option(
        None,
        "The upper clipping bound of the importance ratio is 1 + this value, which defaults to `epsilon`. For the "
        "'cispo' loss, this value is the upper bound itself, and defaults to 5.",
        NON_NEGATIVE,
        _with_loss(*_CLIPPED, "cispo"),
    )
    delta: float | None = option(
        None,
        "An upper bound on the importance ratio that also applies to negative advantages (two-sided clipping). None "
        "sets no such bound.",
        POSITIVE,
        _with_loss(*_CLIPPED),
    )
    sapo_temperature_pos: float = option(
        1.0, "The temperature τ of the 'sapo' loss for positive advantages.", POSITIVE, _with_loss("sapo")
    )
    sapo_temperature_neg: float = option(
        1.05, "The temperature τ of the 'sapo' loss for zero or negative advantages.", POSITIVE, _with_loss("sapo")
    )
    vespo_k_pos: float = option(
        2.0, "The exponent k of the 'vespo' loss for zero or positive advantages.", NON_NEGATIVE, _with_loss("vespo")
    )
    vespo_lambda_pos: float = option(
        3.0, "The decay rate λ of the 'vespo' loss for zero or positive advantages.", NON_NEGATIVE, _with_loss("vespo")
    )
    vespo_k_neg: float = option(
        3.0, "The exponent k of the 'vespo' loss for negative advantages.", NON_NEGATIVE, _with_loss("vespo")
    )
    vespo_lambda_neg: float = option(
        2.0, "The decay rate λ of the 'vespo' loss for negative advantages.", NON_NEGATIVE, _with_loss("vespo")
    )
    off_policy_mask_threshold: float | None = option(
        None,
        "A completion with a negative advantage gets no policy loss if its mean log-probability per token has fallen "
        "by more than this value since it was sampled. None turns the mask off.",
        NON_NEGATIVE,
    )
    top_entropy_quantile: float = option(
        1.0,
        "The fraction of an optimizer step's tokens that get a policy loss, chosen by highest entropy. 1 trains on all "
        "tokens.",
        FRACTION,
    )
    sampling_mask_replay: bool | None = option(
        False,
        "Whether to normalize each token's log-probability over the tokens that `top_k`, `top_p` and `min_p` kept when "
        "it was sampled. This needs `top_k`, and Umbel's engine or vLLM.",
    )
    cast_lm_head_to_fp32: bool = option(
        False,
        "Whether to compute the logits in fp32, both in sampling and in training. This does not apply inside vLLM.",
    )

    # Regularizers
    beta: float = option(
        0.0,
        "The weight of the KL penalty between the policy and the reference model. At 0, no reference model is loaded.",
        NON_NEGATIVE,
    )
    use_bias_correction_kl: bool = option(
        True,
        "Whether to multiply each token's KL penalty by its importance ratio, which corrects the bias of the penalty's "
        "gradient.",
    )
    entropy_coef: float = option(
        0.0, "The weight of the entropy bonus in the loss. With `use_adaptive_entropy`, this is the initial weight."
    )
    use_adaptive_entropy: bool = option(
        False,
        "Whether to adapt the entropy bonus. After a step whose mean entropy is at most `entropy_target`, the bonus "
        "applies and its weight rises. After any other step, the bonus is off and its weight falls.",
    )
    entropy_target: float = option(
        0.2,
        "The mean entropy, in nats per token, at or below which the adaptive entropy bonus applies.",
        NON_NEGATIVE,
        _ADAPTIVE,
    )
    entropy_coef_delta: float = option(
        0.005,
        "The amount by which the weight of the adaptive entropy bonus rises or falls in each optimizer step.",
        NON_NEGATIVE,
        _ADAPTIVE,
    )
    entropy_coef_min: float = option(0.0, "The lowest weight of the adaptive entropy bonus.", needs=_ADAPTIVE)
    entropy_coef_max: float = option(1.0, "The highest weight of the adaptive entropy bonus.", needs=_ADAPTIVE)

    # The importance-sampling correction for vLLM and the int8 KV cache
    vllm_importance_sampling_correction: bool = option(
        True,
        "Whether to apply the importance-sampling correction, which multiplies the loss by the ratio of the trainer's "
        "probability to the sampler's. With vLLM or an int8 KV cache, the two differ even for equal weights.",
        needs=INEXACT,
    )
    vllm_importance_sampling_mode: CorrectionMode | None = option(
        None,
        "How the importance-sampling correction is applied. The 'token_' modes use a ratio for each token, and the "
        "'sequence_' modes use the product over the completion. A ratio outside the bounds is clamped by the "
        "'_truncate' modes, and set to 0 by the '_mask' modes. The default is 'sequence_mask', or 'token_truncate' if "
        "`kv_cache_dtype` is set, because the product over a long completion would then be far from 1.",
        needs=Rule(
            lambda c: c.corrects_engine or c.vllm_importance_sampling_mode == c.usual_correction, _CORRECTED.words
        ),
    )
    vllm_importance_sampling_clip_max: float | None = option(
        3.0,
        "The upper bound on the ratio of the importance-sampling correction. None sets no bound.",
        POSITIVE,
        _CORRECTED,
    )
    vllm_importance_sampling_clip_min: float | None = option(
        None,
        "The lower bound on the ratio of the importance-sampling correction. None sets no bound.",
        NON_NEGATIVE,
        _CORRECTED,
    )
    vllm_importance_sampling_cap: float | None = option(
        None, "An older name for `vllm_importance_sampling_clip_max`.", POSITIVE
    )

    # Options of TRL that Umbel does not support
    log_completions_hub_repo: str | None = option(
        None,
        "Not supported. `log_completions` writes its files in `output_dir`, and you can upload them from there.",
        refused="`log_completions` writes files in `output_dir`. Upload those.",
    )

    def __post_init__(self) -> None:
        self.vllm_importance_sampling_mode = self.vllm_importance_sampling_mode or self.usual_correction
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
                "longer completions count more. For GSPO as published, set `loss_type='grpo'`.",
                stacklevel=2,
            )
        if self.importance_weighted_advantages and self.num_iterations > 1:
            warnings.warn(
                "With `num_iterations` above 1, `importance_weighted_advantages` is known to slow learning or stop it: "
                "samples gain weight by being trained on, which drags their group's advantages down. Turn it off.",
                stacklevel=2,
            )
        if self.weighs_rewards:
            unnormalized = "The 'unnormalized' `importance_weight_estimator`"
            self.refuse(["importance_weight_clip"], f"{unnormalized} is bounded by `importance_weight_clip_max`.")
            self.refuse(["multi_objective_aggregation"], f"{unnormalized} weights summed rewards. Remove either.")
            if self.scale_rewards == "batch":
                raise NotImplementedError(
                    f"{unnormalized} scales each group by itself. Set `scale_rewards` to 'group' or 'none'."
                )
            if self.scale_rewards == "group":
                warnings.warn(
                    f"{unnormalized} divides by the spread of weight × reward. If all of a stale group's weights are "
                    "near 0, or its rewards are equal and all its weights are clipped, its advantages are up to "
                    "10,000 times its rewards. Set `scale_rewards='none'`.",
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
                "`importance_weighted_advantages` needs one advantage for each episode, but `turn_advantages` gives "
                "one for each turn. Turn one of them off."
            )
        if self.turn_advantages and self.multi_objective_aggregation == "normalize_then_sum":
            raise ValueError("`turn_advantages` works on summed rewards. Leave `multi_objective_aggregation` as it is.")
        if self.loss_type == "dr_grpo" and self.max_completion_length is None:
            raise ValueError("The 'dr_grpo' loss divides by `max_completion_length`. Give it a value.")
        if self.sampling_mask_replay and not self.can_replay_mask:
            raise ValueError(
                f"`sampling_mask_replay` stores the kept tokens of each position, so it needs a `top_k` from 1 to "
                f"{MOST_TOP_LOGPROBS}. It does not work with greedy decoding or a `repetition_penalty`."
            )
        if self.entropy_coef_min > self.entropy_coef_max:
            raise ValueError("`entropy_coef_min` is above `entropy_coef_max`. Swap them.")

    def refuse(self, names: Iterable[str], remedy: str) -> None:
        """Raise an error if any option in `names` differs from its default.

        A subclass calls this method from `check`, for options that its algorithm does not use.
        """
        defaults = {field.name: field.default for field in fields(self)}
        for name in names:
            if (value := getattr(self, name)) != defaults[name]:
                raise NotImplementedError(f"`{name}={value!r}` is not supported. {remedy}")

    @property
    def kl_loss_weight(self) -> float:
        """The weight of the KL term in the loss. Subclasses in which `beta` has another meaning override it."""
        return self.beta

    @property
    def uses_reference(self) -> bool:
        return self.beta > 0

    @property
    def weighs_rewards(self) -> bool:
        """Whether stale groups get their advantages from the 'unnormalized' estimator, which reads the raw rewards."""
        return self.importance_weighted_advantages and self.importance_weight_estimator == "unnormalized"

    @property
    def learns_from_rewards(self) -> bool:
        return True

    @property
    def corrects_engine(self) -> bool:
        # With a teacher mixed in, the loss already has the ratio to the sampler's probabilities.
        return INEXACT.holds(self) and self.vllm_importance_sampling_correction and not self.teacher_share

    @property
    def usual_correction(self) -> CorrectionMode:
        return "sequence_mask" if self.kv_cache_dtype == "auto" else "token_truncate"

    @property
    def scoring_temperature(self) -> float:
        return self.temperature

    @property
    def can_replay_mask(self) -> bool:
        return 0 < (self.top_k or 0) <= MOST_TOP_LOGPROBS and self.repetition_penalty == 1 and not self.is_greedy

    @property
    def replays_sampling_mask(self) -> bool:
        return self.can_replay_mask and self.sampling_mask_replay is not False

    @property
    def top_logprobs(self) -> int:
        return (self.top_k or 0) * self.replays_sampling_mask

    @property
    def has_fp32_head(self) -> bool:
        return self.cast_lm_head_to_fp32
