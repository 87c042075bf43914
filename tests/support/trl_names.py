"""The names in TRL 1.20, as `dir` and its parser list them. MiniLLM's are from TRL 1.14.2."""

# ruff: noqa: SIM905

EXPORTS = """
    AsyncGRPOConfig AsyncGRPOTrainer BEMACallback DPOConfig DPOTrainer DatasetMixtureConfig DistillationConfig
    DistillationTrainer GRPOConfig GRPOTrainer KTOConfig KTOTrainer LogCompletionsCallback ModelConfig
    RLOOConfig RLOOTrainer RewardConfig RewardTrainer RichProgressCallback SFTConfig SFTTrainer ScriptArguments
    SyncRefModelCallback TrlParser WeaveCallback add_response_schema apply_chat_template chat_template_utils
    clone_chat_template create_reference_model data_utils extract_prompt get_dataset get_peft_config
    get_quantization_config get_training_chat_template init_zero_verbose is_conversational
    is_conversational_from_value maybe_apply_chat_template maybe_convert_to_chatml maybe_extract_prompt
    maybe_unpair_preference_dataset models pack_dataset prepare_multimodal_messages scripts
    supports_tool_calling trainer unpair_preference_dataset
""".split()

# The methods that each trainer defines or overrides.
METHODS = {
    "GRPO": """
        _calculate_rewards _compute_loss _generate _generate_and_score_completions _generate_single_turn
        _get_eval_sampler _get_per_token_logps_and_entropies _get_tool_suffix_ids _get_train_sampler
        _load_optimizer_and_scheduler _log_completion_extra _log_metric _prepare_inputs _save_checkpoint
        _send_telemetry _set_signature_columns_if_needed _tokenize_prompts _tool_call_loop compute_loss
        create_model_card get_eval_dataloader get_gamma_weights get_high_entropy_mask get_off_policy_mask
        get_train_dataloader log prediction_step training_step
    """.split(),
    "RLOO": """
        _calculate_rewards _compute_loss _generate _generate_and_score_completions _generate_single_turn
        _get_eval_sampler _get_per_token_logps_and_entropies _get_train_sampler _log_completion_extra _log_metric
        _prepare_inputs _save_checkpoint _send_telemetry _set_signature_columns_if_needed _tokenize_prompts
        compute_loss create_model_card get_eval_dataloader get_train_dataloader log prediction_step training_step
    """.split(),
    "DPO": """
        _compute_loss _precompute_ref_logps _prepare_dataset _save_checkpoint _send_telemetry
        _set_signature_columns_if_needed compute_loss compute_ref_log_probs create_model_card evaluate log
        prediction_step training_step
    """.split(),
    "KTO": """
        _compute_kl_logps _compute_loss _get_train_sampler _precompute_ref_logps _prepare_dataset _save_checkpoint
        _send_telemetry _set_signature_columns_if_needed compute_loss compute_ref_log_probs create_model_card
        evaluate log prediction_step training_step
    """.split(),
    "SFT": """
        _prepare_dataset _reject_skip_prepare_without_labels _save_checkpoint _send_telemetry
        _set_signature_columns_if_needed compute_loss create_model_card evaluate log prediction_step training_step
    """.split(),
    "Distillation": """
        _compute_loss _generate _generate_and_score_completions _generate_single_turn _get_eval_sampler
        _get_last_hidden_state _get_tool_suffix_ids _get_train_sampler _prepare_inputs _save_checkpoint
        _send_telemetry _set_signature_columns_if_needed _tokenize_prompts _tool_call_loop compute_loss
        create_model_card get_eval_dataloader get_train_dataloader log prediction_step training_step
    """.split(),
    "AsyncGRPO": """
        _init_lora_sync _inner_training_loop _log_step_metrics _save _save_checkpoint _send_telemetry
        _streaming_iter _sync_weight _sync_weight_lora _sync_weight_merged compute_loss create_model_card
        get_batch_samples get_train_dataloader log training_step
    """.split(),
    "MiniLLM": """
        _calculate_rewards _chunked_logps _compute_advantage _compute_loss _full_logits_logps _generate
        _generate_and_score_completions _generate_single_turn _get_eval_sampler _get_per_token_logps_and_entropies
        _get_tool_suffix_ids _get_train_sampler _load_optimizer_and_scheduler _log_completion_extra _log_metric
        _prepare_inputs _save_checkpoint _send_telemetry _set_signature_columns_if_needed
        _single_step_decomposition_loss _tokenize_prompts _tool_call_loop compute_loss create_model_card
        get_eval_dataloader get_gamma_weights get_high_entropy_mask get_off_policy_mask get_train_dataloader log
        prediction_step training_step
    """.split(),
}

# The options that have a `--no_` flag.
NEGATED = {
    "GRPO": """
        average_tokens_across_devices log_on_each_node logging_nan_inf_filter eval_do_concat_batches
        dataloader_pin_memory dataloader_in_order skip_memory_metrics ds3_gather_for_generation shuffle_dataset
        vllm_importance_sampling_correction use_bias_correction_kl log_multimodal
    """.split(),
    "RLOO": """
        average_tokens_across_devices log_on_each_node logging_nan_inf_filter eval_do_concat_batches
        dataloader_pin_memory dataloader_in_order skip_memory_metrics ds3_gather_for_generation shuffle_dataset
        log_multimodal
    """.split(),
    "DPO": """
        average_tokens_across_devices log_on_each_node logging_nan_inf_filter eval_do_concat_batches
        dataloader_pin_memory dataloader_in_order remove_unused_columns skip_memory_metrics disable_dropout
    """.split(),
    "KTO": """
        average_tokens_across_devices log_on_each_node logging_nan_inf_filter eval_do_concat_batches
        dataloader_pin_memory dataloader_in_order remove_unused_columns skip_memory_metrics disable_dropout
    """.split(),
    "SFT": """
        average_tokens_across_devices log_on_each_node logging_nan_inf_filter eval_do_concat_batches
        dataloader_pin_memory dataloader_in_order remove_unused_columns skip_memory_metrics
    """.split(),
    "Distillation": """
        average_tokens_across_devices log_on_each_node logging_nan_inf_filter eval_do_concat_batches
        dataloader_pin_memory dataloader_in_order skip_memory_metrics ds3_gather_for_generation shuffle_dataset
    """.split(),
    "AsyncGRPO": """
        average_tokens_across_devices log_on_each_node logging_nan_inf_filter eval_do_concat_batches
        ignore_data_skip dataloader_pin_memory dataloader_in_order skip_memory_metrics score_centering
    """.split(),
    "MiniLLM": """
        average_tokens_across_devices gradient_checkpointing log_on_each_node logging_nan_inf_filter
        eval_do_concat_batches dataloader_pin_memory dataloader_in_order skip_memory_metrics disable_dropout
        ds3_gather_for_generation shuffle_dataset vllm_importance_sampling_correction use_bias_correction_kl
        log_multimodal rkl_advantage single_step_decomposition length_normalization
    """.split(),
}
