"""For each field of the configs, a value and a small run in which that value shows."""

import io
import re
import threading
import time
import warnings
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import torch
from transformers import AutoModelForSequenceClassification

from tests.support.composites import store_composite
from tests.support.distillation import make_distiller, tiny_teacher
from tests.support.faulty import Faulty
from tests.support.feedback import FEEDBACK, make_kto
from tests.support.models import flat, tiny_config, tiny_model, tiny_tokenizer
from tests.support.training import ROWS, forward_sizes, make_trainer, patchy_reward, sparse_reward, spread_reward
from umbel import generation

CHATS = [row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in ROWS]
TEXTS = ["the quick brown fox", "jumps over", "the lazy dog"]


@dataclass(frozen=True)
class Effect:
    """`given` are the other options. A callable among them gets the run's folder, and makes a fresh value."""

    value: object
    given: dict = field(default_factory=dict)
    make: object = make_trainer


def each(given, make=make_trainer, **values):
    return {name: Effect(value, given, make) for name, value in values.items()}


def stored(model):
    def store(folder):
        model().save_pretrained(folder / "stored")
        tiny_tokenizer().save_pretrained(folder / "stored")
        return str(folder / "stored")

    return store


def counting():
    """The reward says how large its call was, and on which thread."""
    return lambda prompts: [len(prompts) + (threading.current_thread() is threading.main_thread())] * len(prompts)


def flaky(seconds=0.0):
    """It fails at its first call, and for so long afterwards."""

    def judge(prompts):
        times.append(time.monotonic())
        if len(times) == 1 or times[-1] - times[0] < seconds:
            raise TimeoutError
        return [1] * len(prompts)

    times = []
    return judge


def slow(prompts):
    time.sleep(0.2)
    return [1] * len(prompts)


def failing(prompts):
    return [0] * len(prompts)


def classifier():
    torch.manual_seed(0)
    return AutoModelForSequenceClassification.from_config(tiny_config(num_labels=2, max_position_embeddings=8))


EVALUATING = {"eval_strategy": "steps", "extra": {"eval_dataset": ROWS[:2]}}
STALE = {"num_iterations": 2, "max_steps": 2, "learning_rate": 0.1}
TWO_REWARDS = {"rewards": [sparse_reward, patchy_reward]}
ADAPTIVE = {"use_adaptive_entropy": True, "entropy_target": 5.0, "max_steps": 2}
MOVING = {"beta": 0.3, "sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 2}
VLLM = {"use_vllm": True, "vllm_max_logprob_gap": 1.0}
SERVER = VLLM | {"vllm_mode": "server"}
PRETRAINING = {"extra": {"pretrain_dataset": TEXTS}}
ONLINE = {"rows": ROWS, "extra": {"reward_funcs": spread_reward}, "max_completion_length": 4}
PRECOMPUTED = {"precompute_ref_log_probs": True, "extra": lambda _: {"ref_model": tiny_model(seed=1)}}

# fmt: off
GRPO = {
    **each(
        {}, learning_rate=0.01, logging_steps=2, bf16=True, max_tokens_per_microbatch=12, shuffle_dataset=True,
        max_prompt_length=3, max_completion_length=2, temperature=0.5, top_p=0.5, top_k=2, min_p=0.5,
        repetition_penalty=2.0, generation_kwargs={"do_sample": False}, generation_backend="generate",
        generation_memory_gb=1.0, cache_implementation="static", log_completions=True, num_generations=2,
        generation_batch_size=16, steps_per_generation=2, use_transformers_continuous_batching=True,
        use_transformers_paged=True, scale_rewards="none", loss_type="grpo", top_entropy_quantile=0.5,
        entropy_coef=0.5, use_adaptive_entropy=True, gradient_checkpointing=True,
    ),
    **each({"model": stored(tiny_model)}, model_init_kwargs={"rms_norm_eps": 0.1}),
    **each({"model": lambda _: tiny_model("gpt2-learned-positions")}, disable_dropout=False),
    **each({"model": lambda _: tiny_model("qwen3-moe")}, router_aux_loss_coef=0.5),
    **each({"model": lambda folder: store_composite("mistral3", folder / "stored")}, freeze_vision_tower=True),
    **each({"model": lambda _: tiny_model().bfloat16()}, fp32_master_weights=False),
    **each({"bf16": True}, cast_lm_head_to_fp32=True),
    **each({"rewards": lambda _: lambda prompts, **columns: [len(columns)] * len(prompts)}, remove_unused_columns=True),
    **each({"rewards": lambda _: counting()}, reward_batch_size=2),
    **each({"rewards": lambda _: counting(), "reward_batch_size": 2}, reward_concurrency=2),
    **each({"rewards": lambda _: flaky(), "reward_failure": "skip"}, reward_failure="raise", reward_retries=1),
    **each({"rewards": lambda _: flaky(seconds=0.2), "reward_failure": "skip",
 "reward_retries": 1, "reward_retry_delay": 0},
               reward_retry_delay=0.3),
    **each({"rewards": lambda _: slow}, reward_timeout=0.01),
    **each({"rewards": stored(classifier), "reward_model_label": "0", "reward_model_truncation": "left"},
           reward_model_label="1", reward_model_truncation="right"),
    **each({"rows": CHATS}, chat_template_kwargs={"opening": "well"}),
    **each({"log_completions": True}, num_completions_to_print=1, log_unique_prompts=True),
    **each(EVALUATING, num_generations_eval=2, eval_temperature=0.3, eval_max_completion_length=2, pass_k=[2]),
    **each(EVALUATING | {"rewards": [spread_reward, failing], "pass_k": [1], "pass_reward": "total"},
           pass_reward="failing", pass_threshold=9),
    **each({"max_completion_length": 4}, mask_truncated_completions=True),
    **each({"max_steps": 2}, num_iterations=2),
    **each({"max_steps": 2, "beta": 0.1}, beta=0.5),
    **each(TWO_REWARDS, reward_weights=[2.0, -1.0], multi_objective_aggregation="normalize_then_sum"),
    **each({"rewards": [sparse_reward]}, dynamic_sampling=True),
    **each({"rewards": [sparse_reward], "beta": 0.1}, gradient_filtering=True),
    **each({"gradient_filtering": True}, gradient_filtering_threshold=0.7),
    **each({"rewards": lambda _: lambda prompts: [0] * len(prompts), "dynamic_sampling": True},
           dynamic_sampling_max_rounds=1),
    **each(STALE, importance_weighted_advantages=True, importance_sampling_level="sequence", epsilon=0.01,
           epsilon_high=0.01, delta=0.9, off_policy_mask_threshold=0.01),
    **each(STALE | {"importance_weighted_advantages": True}, importance_weight_clip=1.1,
           importance_weight_level="token_mean", importance_weight_estimator="unnormalized"),
    **each(STALE | {"importance_weighted_advantages": True, "importance_weight_estimator": "unnormalized"},
           importance_weight_clip_max=1.0),
    **each(STALE | {"loss_type": "sapo"}, sapo_temperature_pos=3.0, sapo_temperature_neg=3.0),
    **each(STALE | {"loss_type": "vespo"}, vespo_k_pos=1.0, vespo_lambda_pos=1.0, vespo_k_neg=1.0,
           vespo_lambda_neg=1.0),
    **each(STALE | {"beta": 0.3}, use_bias_correction_kl=False),
    **each(MOVING, sync_ref_model=False, ref_model_mixup_alpha=0.1, ref_model_sync_steps=5),
    **each(ADAPTIVE, entropy_target=0.1, entropy_coef_delta=0.1, entropy_coef_min=0.3, entropy_coef_max=0.001),
    **each({"use_transformers_continuous_batching": True}, transformers_continuous_batching_config={"num_blocks": 64}),
    **each({"vllm_max_logprob_gap": 1.0}, use_vllm=True),
    **each(
        VLLM, vllm_mode="server", vllm_structured_outputs_regex="a+", vllm_max_logprob_gap=1e-3,
        vllm_model_impl="transformers", vllm_enable_sleep_mode=True, vllm_gpu_memory_utilization=0.5,
        vllm_max_model_length=99, vllm_tensor_parallel_size=2, trust_remote_code=True,
        vllm_importance_sampling_correction=False, vllm_importance_sampling_mode="token_mask",
        vllm_importance_sampling_clip_max=1.01, vllm_importance_sampling_clip_min=0.99,
        vllm_importance_sampling_cap=1.01, vllm_engine_kwargs={"max_num_seqs": 3},
    ),
    **each(
        SERVER, vllm_server_base_url="http://127.0.0.1:1", vllm_server_host="::1", vllm_server_port=1,
        vllm_server_timeout=1.0, vllm_weight_transfer="folder", vllm_weights_dir="elsewhere", vllm_group_port=1,
    ),
}
MINILLM = {
    **each({}, make_distiller, single_step_decomposition=False, kd_temperature=2.0, gamma=0.9,
           teacher_mixed_alpha=0.5),
    **each({"gamma": 0.9}, make_distiller, length_normalization=False, rkl_advantage=False),
    **each(STALE | {"gamma": 0.9}, make_distiller, on_policy_logq=True),
    **each({"teacher": stored(tiny_teacher)}, make_distiller, teacher_model_init_kwargs={"rms_norm_eps": 0.1}),
    **each({"model": lambda _: tiny_model("gpt2-learned-positions")}, make_distiller, disable_dropout=False),
    **each(PRETRAINING, make_distiller, pretrain_loss_coef=0.5, pretrain_batch_size=1, pretrain_max_length=3),
}
KTO = {
    **each({}, make_kto, beta=0.9, desirable_weight=1.2, undesirable_weight=1.9, max_length=9,
           precompute_ref_log_probs=True),
    **each({"max_steps": 2, "extra": lambda _: {"ref_model": tiny_model(seed=1)}}, make_kto,
           loss_type="apo_zero_unpaired"),
    **each({"model": lambda _: tiny_model("gpt2-learned-positions")}, make_kto, disable_dropout=False),
    **each(PRECOMPUTED, make_kto, precompute_ref_batch_size=1, precompute_ref_cache_dir="elsewhere"),
    **each({"eval_strategy": "steps", "extra": {"eval_dataset": FEEDBACK[:2]}, "max_completion_length": 4}, make_kto,
           generate_during_eval=True),
    **each(ONLINE, make_kto, num_generations=2, reward_threshold=1.0),
}
# fmt: on


def outcome(effect, folder, options=None, change=lambda trainer: None):
    """All that can be seen of the run, or its error. It runs in `folder`, and `change` gets its trainer once built."""
    seen, passes = {}, []

    def engine(model, *arguments, **keywords):
        seen["engine"] = re.sub(r"0x\w+", "", repr((arguments, keywords)))
        return Faulty(model, noise=0.3)

    given = {name: value(folder) if callable(value) else value for name, value in effect.given.items()}
    engines = patch.multiple(generation, ColocatedVllm=engine, VllmServers=engine)
    with engines, warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()) as printed:
        try:
            with forward_sizes(given.get("extra", {}).get("ref_model", tiny_model())) as seen["reference"]:
                trainer = effect.make(**{"output_dir": "run"} | given | (options or {}))
            change(trainer)
            with trainer.model.get_decoder().register_forward_pre_hook(lambda *_: passes.append(1)):
                trainer.train()
        except (ValueError, RuntimeError, AttributeError) as error:
            return {"error": str(error)}
    backend = vars(trainer).get("sampler") and vars(trainer.sampler.backend)
    return seen | {
        "weights": flat(trainer.model.parameters()).tolist(),
        "logs": [
            {k: v for k, v in log.items() if not re.search("time|second", k)} for log in trainer.state.log_history
        ],
        "tables": [line for line in printed.getvalue().splitlines() if not line.startswith("{")],
        "files": sorted(str(path.parent) for path in Path().rglob("*.*")),
        "passes": len(passes),
        "trained": sum(each.requires_grad for each in trainer.model.parameters()),
        "recomputes": trainer.model.is_gradient_checkpointing,
        "fast_paths": str(trainer.fast_paths),
        "backend": backend
        and (trainer.sampler.backend.name, repr([backend.get(key) for key in ("budget", "_options")])),
    }
