"""What users' programs are written against. Add to these lists freely; never change or remove an entry."""

import dataclasses
import inspect

import pytest
from transformers import TrainingArguments

import umbel

LOSSES = {
    "FusedLinearKTOLoss": "beta desirable_weight undesirable_weight loss_type ignore_index chunk_size mean_logits",
    "Head": "hidden weight bias transform",
    "HeadScores": "logprobs entropy mean_logits teacher_logprobs reverse_kl",
    "KTOStatistics": "chosen_logps rejected_logps chosen_logits rejected_logits chosen_rewards rejected_rewards "
    "chosen_count rejected_count",
    "chunked_reverse_kl": "student teacher targets chunk_size",
    "discounted_returns": "rewards mask gamma length_normalization skip_own",
    "LogitTransform": "scale softcap temperature",
    "WeightedAdvantages": "advantages effective_share clamped",
    "adapt_entropy_coef": "coef entropy target delta bounds",
    "chunked_logprobs": "hidden weight targets bias transform chunk_size",
    "cispo_surrogate": "ratio advantages logprobs max_ratio",
    "clipped_surrogate": "ratio advantages epsilon_low epsilon_high delta",
    "engine_correction": "old_logprobs sampler_logprobs mask mode clip_min clip_max",
    "entropy_bonus": "entropy mask tokens",
    "group_advantages": "rewards scale",
    "importance_ratio": "logprobs old_logprobs mask level",
    "importance_weighted_advantages": "advantages log_weights scored clip",
    "kl_penalty": "logprobs ref_logprobs",
    "log_importance_weights": "logprobs old_logprobs mask level",
    "loss_weights": "lengths loss_type max_completion_length",
    "normalized_sum_advantages": "rewards weights",
    "off_policy_mask": "logprobs sampler_logprobs advantages mask threshold",
    "router_balance_loss": "router_logits top_k token_counts",
    "sapo_surrogate": "ratio advantages temperature_pos temperature_neg",
    "token_mean": "values mask",
    "token_sum": "values mask",
    "top_entropy_mask": "entropy mask quantile",
    "total_rewards": "rewards weights",
    "vespo_surrogate": "log_weight advantages logprobs positive negative",
}
CLASSES = {
    "Completion": "ids finished logprobs",
    "GRPOTrainer": "model reward_funcs args train_dataset eval_dataset processing_class reward_processing_classes "
    "callbacks optimizers quantization_config peft_config tools rollout_func environment_factory ref_model "
    "compute_metrics",
    "Group": "samples",
    "MicroBatch": "samples mask logprobs entropy advantages old_logprobs sampler_logprobs ref_logprobs high_entropy "
    "engine_correction teacher",
    "FeedbackPrediction": "samples rewards",
    "KTOTrainer": "model ref_model args data_collator train_dataset eval_dataset processing_class compute_metrics "
    "callbacks optimizers quantization_config peft_config reward_funcs reward_processing_classes",
    "MiniLLMTrainer": "model teacher_model reward_funcs args train_dataset eval_dataset processing_class "
    "reward_processing_classes callbacks optimizers peft_config rollout_func quantization_config ref_model "
    "compute_metrics teacher_processing_class pretrain_dataset",
    "TeacherScores": "logprobs student_logprobs reverse_kl",
    "Prompt": "ids row index seed",
    "RolloutPrediction": "groups",
    "Sample": "prompt completion loss_mask extras rewards reward advantage policy_version old_logprobs ref_logprobs",
}
HOOKS = {
    "generate": "self prompts",
    "compute_rewards": "self samples",
    "compute_advantages": "self groups",
    "select_samples": "self groups",
    "token_loss": "self batch",
    "log_metric": "self name value mask",
    "close": "self",
}
# fmt: off
TRL_DEFAULTS = {
    "learning_rate": 1e-6, "logging_steps": 10, "bf16": None, "gradient_checkpointing": True,
    "remove_unused_columns": False, "model_init_kwargs": None, "trust_remote_code": False,
    "router_aux_loss_coef": None, "disable_dropout": False, "cast_lm_head_to_fp32": False, "num_generations": 8,
    "num_generations_eval": None, "max_completion_length": 512, "ds3_gather_for_generation": True,
    "shuffle_dataset": True, "pad_to_multiple_of": "auto", "generation_batch_size": None,
    "steps_per_generation": None, "temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": None,
    "generation_kwargs": None, "chat_template_kwargs": None, "repetition_penalty": 1.0, "cache_implementation": None,
    "use_vllm": False, "vllm_mode": "colocate", "vllm_model_impl": "vllm", "vllm_enable_sleep_mode": False,
    "vllm_structured_outputs_regex": None, "vllm_server_base_url": None, "vllm_server_host": "0.0.0.0",
    "vllm_server_port": 8000, "vllm_server_timeout": 240.0, "vllm_group_port": 51216,
    "vllm_gpu_memory_utilization": 0.3, "vllm_max_model_length": None, "vllm_tensor_parallel_size": 1, "beta": 0.0,
    "num_iterations": 1, "epsilon": 0.2, "delta": None, "epsilon_high": None, "sapo_temperature_neg": 1.05,
    "sapo_temperature_pos": 1.0, "vespo_k_pos": 2.0, "vespo_lambda_pos": 3.0, "vespo_k_neg": 3.0,
    "vespo_lambda_neg": 2.0, "importance_sampling_level": "token", "reward_weights": None,
    "multi_objective_aggregation": "sum_then_normalize", "scale_rewards": "group", "loss_type": "dapo",
    "mask_truncated_completions": False, "sync_ref_model": False, "ref_model_mixup_alpha": 0.6,
    "ref_model_sync_steps": 512, "top_entropy_quantile": 1.0, "entropy_coef": 0.0, "use_adaptive_entropy": False,
    "entropy_coef_min": 0.0, "entropy_coef_max": 1.0, "entropy_coef_delta": 0.005, "entropy_target": 0.2,
    "max_tool_calling_iterations": None, "vllm_importance_sampling_correction": True,
    "vllm_importance_sampling_mode": "sequence_mask", "vllm_importance_sampling_clip_max": 3.0,
    "vllm_importance_sampling_clip_min": None, "off_policy_mask_threshold": None, "use_bias_correction_kl": True,
    "log_completions": False, "log_multimodal": True, "num_completions_to_print": None, "log_unique_prompts": False,
    "log_completions_hub_repo": None, "use_transformers_continuous_batching": False,
    "transformers_continuous_batching_config": None, "use_transformers_paged": False,
    "vllm_importance_sampling_cap": None,
}
OUR_DEFAULTS = {
    "max_prompt_length": None, "max_tokens_per_microbatch": None, "generation_backend": "auto",
    "generation_memory_gb": None, "dynamic_sampling": False, "dynamic_sampling_max_rounds": 3,
    "importance_weighted_advantages": False, "importance_weight_clip": 5.0, "importance_weight_level": "sequence",
    "logging_nan_inf_filter": False, "gradient_filtering": False, "gradient_filtering_threshold": 0.0,
    "vllm_max_logprob_gap": None, "vllm_weight_transfer": "auto", "vllm_weights_dir": None, "torch_compile": None,
}
MINILLM_DEFAULTS = {
    "teacher_model_init_kwargs": None, "disable_dropout": True, "rkl_advantage": True,
    "single_step_decomposition": True, "kd_temperature": 1.0, "gamma": 0.0, "length_normalization": True,
    "on_policy_logq": False, "teacher_mixed_alpha": 0.0, "pretrain_loss_coef": 1.0, "pretrain_batch_size": None,
    "pretrain_max_length": 512,
}
TRL_KTO_DEFAULTS = {
    "learning_rate": 1e-6, "bf16": None, "gradient_checkpointing": True, "logging_steps": 10,
    "model_init_kwargs": None, "trust_remote_code": False, "router_aux_loss_coef": None, "disable_dropout": True,
    "dataset_num_proc": None, "max_length": 1024, "pad_to_multiple_of": "auto", "precompute_ref_log_probs": False,
    "precompute_ref_batch_size": None, "loss_type": "kto", "beta": 0.1, "desirable_weight": 1.0,
    "undesirable_weight": 1.0, "activation_offloading": False, "sync_ref_model": False, "ref_model_mixup_alpha": 0.6,
    "ref_model_sync_steps": 512,
}
OUR_KTO_DEFAULTS = {
    "precompute_ref_cache_dir": None, "generate_during_eval": False, "num_generations": 1, "reward_threshold": 0.5,
    "use_liger_loss": False,
}
# fmt: on
SCRIPT_HELPERS = {"ModelConfig", "ScriptArguments", "TrlParser", "get_peft_config", "get_quantization_config"}


def test_exported_names():
    configs = {"GRPOConfig", "KTOConfig", "MiniLLMConfig"}
    assert set(umbel.__all__) == {
        *CLASSES,
        *SCRIPT_HELPERS,
        *configs,
        "EngineError",
        "RewardError",
        "losses",
        "rewards",
    }
    assert all(getattr(umbel, name) for name in umbel.__all__)
    assert set(umbel.losses.__all__) == set(LOSSES)


@pytest.mark.parametrize(("owner", "pinned"), [(umbel.losses, LOSSES), (umbel, CLASSES), (umbel.GRPOTrainer, HOOKS)])
def test_parameters_and_their_order(owner, pinned):
    assert {name: " ".join(inspect.signature(getattr(owner, name)).parameters) for name in pinned} == pinned


def own_defaults(config):
    fields = set(dataclasses.fields(config)) - set(dataclasses.fields(TrainingArguments))
    return {field.name: field.default for field in fields}


def test_config_fields_and_defaults():
    grpo = TRL_DEFAULTS | OUR_DEFAULTS
    assert own_defaults(umbel.GRPOConfig) == grpo
    assert own_defaults(umbel.MiniLLMConfig) == grpo | MINILLM_DEFAULTS
    kto, pinned = own_defaults(umbel.KTOConfig), TRL_KTO_DEFAULTS | OUR_KTO_DEFAULTS
    assert kto == {name: grpo[name] for name in kto.keys() - pinned.keys()} | pinned
