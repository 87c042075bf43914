"""Every option of the loss as a run of four steps on one rollout, for one process and for two."""

from dataclasses import dataclass, field

from tests.support.training import WithEnvironment, patchy_reward, sparse_reward, spread_reward, train

SCHEDULE = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2, "num_iterations": 4, "max_steps": 4}
WEIGHTED = {"importance_weighted_advantages": True}
UNNORMALIZED = WEIGHTED | {"importance_weight_estimator": "unnormalized"}
SPANNING = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "generation_batch_size": 12}


@dataclass(frozen=True)
class Case:
    option: dict
    given: dict = field(default_factory=dict)
    rewards: tuple = (spread_reward,)

    @property
    def without_option(self):
        return SCHEDULE | self.given | {"rewards": self.rewards}


TWO_REWARDS = {"rewards": (sparse_reward, patchy_reward)}
SPARSE = {"rewards": (sparse_reward,)}

OPTION_CASES = {
    "dapo": Case({}),
    **{name: Case({"loss_type": name}) for name in ("grpo", "dr_grpo", "bnpo", "luspo", "cispo", "sapo", "vespo")},
    "epsilon": Case({"epsilon": 0.05}),
    "epsilon-high": Case({"epsilon_high": 0.5}),
    "delta": Case({"delta": 1.02}),
    "cispo-cap": Case({"epsilon_high": 1.1}, {"loss_type": "cispo"}),
    "sapo-temperatures": Case({"sapo_temperature_pos": 3.0, "sapo_temperature_neg": 6.0}, {"loss_type": "sapo"}),
    "vespo-kernels": Case(
        {"vespo_k_pos": 1.0, "vespo_lambda_pos": 0.5, "vespo_k_neg": 1.5, "vespo_lambda_neg": 2.5},
        {"loss_type": "vespo"},
    ),
    **{
        f"sequence-level-{name}": Case({"importance_sampling_level": "sequence"}, {"loss_type": name, "beta": 0.1})
        for name in ("grpo", "luspo", "cispo", "sapo")
    },
    "temperature": Case({"temperature": 0.7}),
    "kl": Case({"beta": 0.3}),
    "kl-uncorrected": Case({"use_bias_correction_kl": False}, {"beta": 0.3}),
    "moving-reference": Case(
        {"sync_ref_model": True, "ref_model_sync_steps": 1, "ref_model_mixup_alpha": 0.8},
        {"beta": 0.5, "num_iterations": 2},
    ),
    "scale-batch": Case({"scale_rewards": "batch"}, **TWO_REWARDS),
    "scale-none": Case({"scale_rewards": "none"}),
    "reward-weights": Case({"reward_weights": [2.0, -0.5]}, **TWO_REWARDS),
    "normalize-then-sum": Case(
        {"multi_objective_aggregation": "normalize_then_sum"}, {"reward_weights": [1.0, 0.5]}, **TWO_REWARDS
    ),
    "truncation": Case({"mask_truncated_completions": True}, {"max_completion_length": 5}),
    "truncation-grpo": Case({"mask_truncated_completions": True}, {"max_completion_length": 5, "loss_type": "grpo"}),
    "off-policy-mask": Case({"off_policy_mask_threshold": 0.05}, {"beta": 0.1}),
    "entropy-quantile": Case({"top_entropy_quantile": 0.4}, {"beta": 0.1}, **SPARSE),
    "entropy-bonus": Case({"entropy_coef": 0.3}, {"loss_type": "grpo"}, **SPARSE),
    "entropy-bonus-quantile": Case({"entropy_coef": 0.3}, {"top_entropy_quantile": 0.5}),
    "adaptive-entropy": Case(
        {"use_adaptive_entropy": True, "entropy_target": 5.0, "entropy_coef_delta": 0.2, "entropy_coef_max": 0.5}
    ),
    "adaptive-entropy-floor": Case({"entropy_coef_min": 0.3}, {"use_adaptive_entropy": True, "entropy_target": 5.0}),
    "filtering": Case({"gradient_filtering": True, "gradient_filtering_threshold": 0.7}),
    "filtering-kl": Case({"gradient_filtering": True}, {"beta": 0.3, "entropy_coef": 0.2}, **SPARSE),
    "weighted": Case(WEIGHTED),
    "weighted-unscored": Case(WEIGHTED, {"beta": 0.1}, rewards=(patchy_reward,)),
    "weighted-across-packs": Case(WEIGHTED, {"max_tokens_per_microbatch": 16}, **SPARSE),
    "weighted-across-steps": Case(WEIGHTED, SPANNING),
    "weighted-truncated": Case(WEIGHTED, {"mask_truncated_completions": True, "max_completion_length": 5}),
    "weighted-quantile": Case(WEIGHTED, {"top_entropy_quantile": 0.5}),
    "weighted-clip": Case({"importance_weight_clip": 1.1}, WEIGHTED),
    "weighted-unclipped": Case({"importance_weight_clip": None}, WEIGHTED | {"learning_rate": 0.08}),
    "weighted-token-mean": Case({"importance_weight_level": "token_mean"}, WEIGHTED),
    "unnormalized": Case({"importance_weight_estimator": "unnormalized"}, WEIGHTED | SPANNING, **SPARSE),
    # Equal rewards with clipped weights have no spread. Scaling by it makes the run diverge and amplifies rounding.
    "unnormalized-clip": Case(
        {"importance_weight_clip_max": 1.1}, UNNORMALIZED | {"scale_rewards": "none"}, rewards=(patchy_reward,)
    ),
    "unnormalized-as-published": Case(
        {"epsilon": 1e9},
        UNNORMALIZED | {"scale_rewards": "none", "gradient_filtering": True, "gradient_filtering_threshold": 0.1},
        **SPARSE,
    ),
    **{
        f"weighted-filtering-{name}": Case(
            {"gradient_filtering": True, "gradient_filtering_threshold": 0.6}, WEIGHTED | {"beta": 0.2} | cut
        )
        for name, cut in [("in-one-pack", {}), ("across-packs", {"max_tokens_per_microbatch": 16})]
    },
}


def run_case(name, processes=1, **overrides):
    options = OPTION_CASES[name].without_option | OPTION_CASES[name].option | overrides
    options["per_device_train_batch_size"] //= processes
    return train(WithEnvironment, **options)
