"""The memory plan at real model sizes. The models are on the meta device, and the cards are only numbers."""

import re
from dataclasses import replace
from functools import cache

import pytest
import torch

from benchmarks.gpu.longest import needs_of
from tests.support.real_shapes import meta_model
from tests.support.schedule import run_schedule
from umbel import DistillationConfig, DPOConfig, GRPOConfig
from umbel.generation.engine.draft_count import StepCost
from umbel.learning.memory import MemoryPlan
from umbel.learning.needs import Needs, Sharding
from umbel.modeling.target import Target

GIB = 2**30
# The total memory, and what is free once CUDA has started
CARDS = {"H100": (79.2, 78.6), "RTX 4090": (23.6, 23.1)}
ROLLOUT = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 16}
NEITHER = {"activation_offloading": False, "tiled_mlp": False}
shared_model = cache(meta_model)


def planned(name, card, lora=False, config=GRPOConfig, reference=False, host=None, **options):
    """With the options that are the default on a GPU."""
    total, free = (int(each * GIB) for each in CARDS[card])
    args = config(use_cpu=True, bf16=True, torch_compile=True, **{"optim": "adamw_torch_fused"} | ROLLOUT | options)
    model = shared_model(name, torch.bfloat16 if lora else torch.float32, lora)
    needs = Needs.of(model, args, total, reference=reference, samples=config is GRPOConfig)
    return MemoryPlan(args, needs, free, total, host)


@pytest.mark.parametrize(("card", "tokens"), [("H100", 8192), ("RTX 4090", 2048)])
def test_8b_with_lora_fits(card, tokens):
    plan = planned("Qwen3-8B", card, lora=True, reference=True, max_completion_length=tokens)
    plan.require_fit()
    assert plan.peak <= plan.available and plan.pack_tokens >= tokens + 256
    assert plan.needs.lasting()["weights"] == pytest.approx(8.19e9 * 2, rel=0.02)  # once, and in bf16
    assert plan.needs.engine_copy < 0.1 * GIB


def test_long_rollouts_of_a_small_model_are_never_preempted_on_80_gb():
    """128 completions of up to 8,192 tokens, with a median of 4,500, through the real scheduler."""
    plan = planned("Qwen3-1.7B", "H100", max_completion_length=8192)
    budget = replace(plan.needs.cache, total=plan.generation_bytes)
    counts, quarter = (run_schedule(replace(budget, total=total)) for total in (budget.total, int(79.2 * GIB / 4)))

    assert (counts.preemptions, counts.steps) == (0, 8191) and counts.prefilled == 16 * 128
    assert counts.captures == len(counts.shapes) < 32
    assert quarter.preemptions > 0 and quarter.steps > 1.5 * 8191  # so the workload does need the memory


def test_drafts_take_a_third_off_a_long_rollouts_steps_and_reads_and_stop_if_they_are_rejected():
    plan = planned("Qwen3-1.7B", "H100", max_completion_length=8192)
    target = Target(torch.device("cuda"), torch.bfloat16)
    costs = [StepCost.of(meta_model("Qwen3-1.7B", torch.float32, False), target, False)]
    budget = replace(plan.needs.cache, total=plan.generation_bytes)
    plain, likely, never = (
        run_schedule(budget, prompts=4, costs=given, acceptance=chances)
        for given, chances in (((), ()), (costs, (0.3, 0.45, 0.55, 0.6)), (costs, (0, 0, 0, 0)))
    )
    assert likely.steps < 0.7 * plain.steps and likely.keys_read < 0.7 * plain.keys_read and likely.captures < 40
    assert never.steps == plain.steps and 0 < never.drafting_steps < 0.05 * never.steps


def test_the_plan_counts_an_int8_cache():
    plain, int8 = (planned("Qwen3-8B", "H100", lora=True, kv_cache_dtype=kind).needs for kind in ("auto", "int8"))
    assert int8.sampling(2**50)["KV cache"] / plain.sampling(2**50)["KV cache"] == (128 + 4) / 256


@pytest.mark.parametrize(
    ("name", "lora", "options", "remedies", "useless"),
    [
        ("Qwen3-8B", False, {}, ["--use_peft", "--load_in_4bit", "FSDP2 on 8 GPUs"], ["adamw_8bit", "FSDP2 on 4"]),
        ("Qwen3-1.7B", False, {}, ["adamw_8bit", "--use_peft", "FSDP2 on 2 GPUs"], ["FSDP2 on 4", "completion"]),
        ("Qwen3-8B", True, {"max_completion_length": 32768} | NEITHER, ["length=8192"], ["=4096", "=16384"]),
        ("Qwen3-8B", True, {"max_completion_length": 12000} | NEITHER, ["offloading=True", "parallel_size=2"], ["=4`"]),
        ("Qwen3-8B", True, {"gradient_checkpointing": False, "max_completion_length": 2048}, ["checkpointing"], []),
        ("Qwen3-8B", True, {"use_vllm": True, "vllm_mode": "colocate"}, ["--load_in_4bit"], ["sleep_mode"]),
    ],
)
def test_a_run_that_cannot_fit_gets_a_table_and_only_the_options_that_would_help(
    name, lora, options, remedies, useless
):
    with pytest.raises(ValueError, match="needs at least") as caught:
        planned(name, "RTX 4090", lora, **options).require_fit()
    table, advice = str(caught.value).split("would make it fit")
    assert re.search(r"always +weights +[\d.]+ GiB", table) and "activations of" in table
    assert [each for each in remedies if each not in advice] == [each for each in useless if each in advice] == []


def test_an_explicit_budget_overrules_an_estimate_but_not_the_size_of_the_weights(caplog):
    planned("Qwen3-8B", "RTX 4090", True, max_completion_length=65536, max_tokens_per_microbatch=512).require_fit()
    assert "goes ahead" in caplog.text
    with pytest.raises(ValueError, match="needs at least"):
        planned("Qwen3-8B", "RTX 4090", max_tokens_per_microbatch=512).require_fit()


def test_a_sleeping_vllm_counts_while_it_samples():
    options = {"use_vllm": True, "vllm_mode": "colocate", "vllm_gpu_memory_utilization": 0.7}
    with pytest.raises(ValueError, match=r"(?s)would make it fit.*vllm_enable_sleep_mode.*half the"):
        planned("Qwen3-1.7B", "H100", **options | {"vllm_gpu_memory_utilization": 0.66}).require_fit()
    with pytest.raises(ValueError, match=r"sampling +vLLM"):
        planned("Qwen3-1.7B", "H100", vllm_enable_sleep_mode=True, host=0, **options).require_fit()
    (plan := planned("Qwen3-1.7B", "H100", vllm_enable_sleep_mode=True, **options)).require_fit()
    assert plan.expected == ["offload_optimizer_for_sampling"] and plan.peak <= plan.available


def test_a_max_length_that_would_not_fit_draws_a_warning(caplog):
    planned("Qwen3-8B", "RTX 4090", True, DPOConfig).require_fit()
    assert not caplog.text
    planned("Qwen3-8B", "RTX 4090", True, DPOConfig, max_length=131072).require_fit()
    assert re.search(r"up to about \d{5} tokens", caplog.text)


def test_a_reference_counts_unless_it_is_precomputed():
    held, freed = (
        planned("Qwen3-1.7B", "H100", config=DPOConfig, reference=True, precompute_ref_log_probs=each).needs.lasting()
        for each in (False, True)
    )
    assert (held["reference"], freed["reference"]) == (held["weights"], 0)


def test_sharding_divides_the_state_and_sampling_still_needs_a_whole_model():
    whole = planned("Qwen3-8B", "H100", offload_optimizer_for_sampling=False).needs
    sharded = replace(whole, sharding=Sharding(1 / 8, 1 / 8, 1 / 8))
    assert sum(sharded.lasting().values()) == pytest.approx(8.19e9 * 12 / 8, rel=0.01)
    assert sharded.engine_copy == pytest.approx(8.19e9 * 2, rel=0.01) and sharded.least < 40 * GIB < whole.least


def test_more_memory_never_gives_smaller_budgets_and_the_plan_always_fits():
    base = planned("Qwen3-1.7B", "H100", max_completion_length=4096)
    frees = range(base.needs.least + 5 * GIB, 80 * GIB, 2**29 + 12345)
    plans = [MemoryPlan(base._args, base.needs, free, 80 * GIB) for free in frees]
    for budgets in zip(*((plan.pack_tokens, plan.generation_bytes) for plan in plans), strict=True):
        assert list(budgets) == sorted(budgets) and len(set(budgets)) > 3
    assert all(plan.peak <= plan.available for plan in plans)


def test_8b_in_4_bits_samples_and_trains_128000_tokens_in_80_gb(caplog):
    args, needs = needs_of("Qwen3-8B", "4-bit")
    needs, card = replace(needs, completion=128_000 - needs.prompt), [int(each * GIB) for each in CARDS["H100"][::-1]]
    (plan := MemoryPlan(args, needs, *card, 100 * GIB)).require_fit()
    assert plan.peak <= plan.available and plan.generation_bytes >= needs.least_budget and plan.pack_tokens == 16384
    assert plan.expected == ["activation_offloading"] and "uses `activation_offloading` in passes of" in caplog.text
    assert re.search(r"(?s)host +offloaded activations +35.16 GiB.*It uses `activation_offloading`", str(plan))

    (plan := MemoryPlan(args, needs, *card, 30 * GIB)).require_fit()
    assert plan.expected == ["tiled_mlp"]  # The host is too small for the cheaper option.


def test_the_plan_turns_on_the_cheapest_options_that_fit_each_pass_unless_they_are_set():
    def choices(**options):
        plan = planned("Qwen3-8B", "H100", True, DPOConfig, max_length=2**18, **options)
        return [plan.choose(tokens) for tokens in (16384, 120_000, 2**18)]

    offloading, tiling = ["activation_offloading"], ["tiled_mlp"]
    assert choices() == [[], offloading, offloading + tiling]
    assert choices(activation_offloading=False) == [[], tiling, tiling]
    assert choices(tiled_mlp=True) == [tiling, tiling, offloading + tiling]
    assert choices(**NEITHER) == choices(gradient_checkpointing=False) == [[], [], []]


@pytest.mark.filterwarnings("ignore:.*has no effect without a CUDA device")
def test_too_little_host_memory_is_reported_before_training(caplog):
    with pytest.raises(ValueError, match=r"`activation_offloading`.* 9.07 GiB of pinned host memory"):
        planned(
            "Qwen3-8B", "H100", True, host=GIB, max_completion_length=2**15, activation_offloading=True
        ).require_fit()
    planned("Qwen3-8B", "H100", True, DPOConfig, host=GIB, max_length=2**17).require_fit()
    assert "will stay on the GPU" in caplog.text


def test_a_resume_adopts_the_stored_thresholds_only_if_they_fit_and_the_options_are_not_set():
    small, large, off = (
        planned("Qwen3-8B", card, True, **options)
        for card, options in [("RTX 4090", {}), ("H100", {}), ("H100", NEITHER)]
    )
    thresholds, states = dict(small.thresholds), [large.state_dict(), small.state_dict(), small.state_dict()]
    assert large.thresholds != thresholds
    for plan, state in zip((small, large, off), states, strict=True):
        plan.load_state_dict(state)
    assert small.thresholds == large.thresholds == thresholds and off.thresholds == {}


def test_a_rank_of_a_context_parallel_group_holds_its_share_of_a_pass():
    one = planned("Qwen3-8B", "H100", lora=True)
    four = MemoryPlan(one._args, replace(one.needs, group=4), *(int(each * GIB) for each in CARDS["H100"][::-1]))
    assert four.pack_tokens == 4 * one.pack_tokens
    assert list(four.needs.training(40_000).values()) == list(one.needs.training(10_000).values())


def test_self_distillation_counts_the_teachers_pass_and_its_moving_average():
    model, options = shared_model("Qwen3-1.7B", torch.float32, False), {"use_cpu": True, "bf16": True}
    args = DistillationConfig(teacher_prompt_column="hinted", teacher_ema_decay=0.99, **options)
    own = Needs.of(model, args, 0, reference=args.uses_reference)
    other = Needs.of(model, DistillationConfig(**options), 0, teachers=[model])
    assert own.training(256) == other.training(256)
    assert sum(own.lasting().values()) == sum(other.lasting().values())
    remedies = " ".join(change for change, _ in own.alternatives())
    assert "`teacher_ema_decay=0`" in remedies and "beta=0" not in remedies
