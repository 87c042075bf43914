import dataclasses
import warnings

import pytest
import torch
from transformers import HfArgumentParser, TrainingArguments

from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.training import ROWS, make_config, make_trainer, spread_reward
from umbel import GRPOConfig, GRPOTrainer


@pytest.mark.parametrize("native", [False, True])
def test_a_default_config_suits_the_hardware_without_a_word(monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    with warnings.catch_warnings(action="error"):
        config = GRPOConfig(use_cpu=torch.accelerator.is_available())
    assert (config.use_cpu, config.bf16, config.gradient_checkpointing) == (True, native, True)
    assert (config.generation_batch_size, config.steps_per_generation) == (8, 1)


def test_flags_parse_and_a_config_survives_replace():
    flags = "--loss_type grpo --scale_rewards false --no_gradient_checkpointing --reward_weights 1 0.5 --use_cpu"
    arguments = [*flags.split(), "--generation_kwargs", '{"top_k": 5}', "--steps_per_generation", "2"]
    (config,) = HfArgumentParser(GRPOConfig).parse_args_into_dataclasses(arguments)
    config = dataclasses.replace(config, per_device_train_batch_size=16)

    assert (config.loss_type, config.scale_rewards, config.gradient_checkpointing) == ("grpo", "none", False)
    assert (config.reward_weights, config.top_k, config.generation_batch_size) == ([1, 0.5], 5, 32)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_type": "drgrpo"}, "Did you mean 'dr_grpo'"),
        ({"torch_compile": False, "torch_compile_mode": "default"}, "have no effect with"),
        ({"torch_compile_backend": "inducter"}, "Did you mean 'inductor'"),
        ({"torch_compile_mode": "reduce-overhead"}, "its own CUDA graphs"),
        ({"scale_rewards": "std"}, "'group', 'batch', 'none'"),
        ({"generation_backend": "fast"}, "'auto', 'decoder', 'generate'"),
        ({"importance_sampling_level": "word"}, "'token', 'sequence'"),
        ({"num_generations": 1, "dynamic_sampling": True}, "at least 2"),
        ({"num_generations": 3}, "`generation_batch_size` to 24, or `gradient_accumulation_steps` to 3"),
        ({"generation_batch_size": 20}, r"`generation_batch_size` to 16 or 24\."),
        ({"generation_batch_size": 16, "steps_per_generation": 3}, "only one"),
        ({"num_iterations": 0}, "at least 1"),
        ({"per_device_train_batch_size": 0}, "at least 1"),
        ({"temperature": 0}, "do_sample"),
        ({"top_p": 1.5}, "between 0 and 1"),
        ({"beta": float("nan")}, "0 or more"),
        ({"beta": "0.1"}, "0 or more"),
        ({"loss_type": "dr_grpo", "max_completion_length": None}, "Give it a value"),
        ({"generation_kwargs": {"tempreture": 2}}, "Did you mean 'temperature'"),
        ({"generation_kwargs": {"num_return_sequences": 2}}, "Set `num_generations`"),
        ({"generation_kwargs": {"output_scores": True}}, "rollout_func"),
        ({"generation_kwargs": {"typical_p": 0.5}, "generation_backend": "decoder"}, "does not support"),
        ({"use_vllm": True, "use_transformers_paged": True}, "Choose one"),
        ({"use_vllm": True, "generation_backend": "decoder"}, "Choose one"),
        ({"use_vllm": True, "generation_kwargs": {"typical_p": 0.5}}, "vLLM does not support"),
        ({"use_vllm": True, "vllm_tensor_parallel_size": 2}, "must divide the 1 training processes"),
        ({"use_vllm": True, "vllm_importance_sampling_mode": "token_mak"}, "Did you mean 'token_mask'"),
        ({"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": "localhost:8000"}, "a URL like"),
        ({"use_transformers_paged": True, "repetition_penalty": 1.1}, "does not support .'repetition_penalty'"),
        ({"use_transformers_paged": True, "transformers_continuous_batching_config": {"blocks": 1}}, "'num_blocks'"),
        ({"auto_find_batch_size": True}, "is halved"),
        ({"use_liger_kernel": True}, "needs a GPU"),
        ({"log_completions_hub_repo": "me/logs"}, "not supported"),
    ],
)
def test_a_bad_config_names_the_remedy(options, message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        make_config(**options)


@pytest.mark.parametrize(
    "options",
    [
        {"sapo_temperature_pos": 2.0},
        {"delta": 2.0, "loss_type": "cispo"},
        {"gradient_filtering_threshold": 0.1},
        {"importance_weighted_advantages": True},
        {"vllm_mode": "server"},
        {"entropy_target": 1.0},
    ],
)
def test_an_option_without_effect_is_reported(options):
    with pytest.warns(UserWarning, match=f"`{next(iter(options))}=.*has no effect without"):
        make_config(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": ROWS[:1]}, "has 1 rows, but one rollout needs 2"),
        ({"rows": [*ROWS, {"prompt": ""}]}, "row 12 is empty"),
        ({"rows": [{"text": "x"}] * 2}, "no 'prompt' column"),
        ({"rows": {"train": ROWS}}, "one split"),
        ({"rows": [*ROWS, {"prompt": "x" * 505}]}, "row 12 has at least 505 tokens"),
        ({"rows": iter(ROWS), "max_steps": -1}, "Set `max_steps`"),
        ({"extra": {"eval_dataset": {"hard": [{"prompt": None}]}}}, "The row is in 'hard'"),
        ({"max_completion_length": 512}, "no room for a prompt"),
        ({"rewards": None}, "Pass `reward_funcs`"),
        ({"rewards": [spread_reward, 3]}, "Give a function"),
        ({"reward_weights": [1.0, 2.0]}, "2 entries, but there are 1"),
        ({"router_aux_loss_coef": 0.1}, "no router logits"),
        ({"model_init_kwargs": {"dtype": "bfloat16"}}, "already loaded"),
        ({"extra": {"tools": [len]}}, "Give a function"),
        ({"extra": {"processing_class": None}}, "Pass `processing_class`"),
        ({"extra": {"ref_model": tiny_model(vocab_size=20)}, "beta": 0.1}, "knows 20 tokens"),
        ({"extra": {"ref_model": tiny_model("gpt-neox")}, "beta": 0.1, "sync_ref_model": True}, "no parameter like"),
    ],
)
def test_bad_input_fails_before_the_model_runs(options, message):
    model = tiny_model()
    model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        make_trainer(model=model, **options)


def test_foreign_arguments_and_a_reference_that_is_the_policy_are_refused(tmp_path):
    model = tiny_model()
    with pytest.raises(TypeError, match=r"Use `umbel.GRPOConfig`"):
        GRPOTrainer(model, spread_reward, TrainingArguments(tmp_path))
    with pytest.raises(ValueError, match="would not stay frozen"):
        make_trainer(model=model, extra={"ref_model": model}, beta=0.1)


def test_a_back_end_that_cannot_serve_the_model_is_an_error_only_if_it_was_asked_for():
    with pytest.raises(ValueError, match="does not support MambaForCausalLM"):
        make_trainer(model=tiny_model("mamba"), generation_backend="decoder")


def test_weights_load_in_fp32(tmp_path):
    for part in (tiny_model().bfloat16(), tiny_tokenizer()):
        part.save_pretrained(tmp_path)
    assert make_trainer(model=str(tmp_path), extra={"processing_class": None}).model.dtype == torch.float32
