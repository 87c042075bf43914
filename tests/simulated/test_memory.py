"""The memory plan against the simulated device's own count, and what happens when memory runs out."""

import gc
import json
import logging
import os
import random
import re
import signal
import warnings
from contextlib import nullcontext
from itertools import product

import pytest
import torch
from peft import LoraConfig
from transformers import BitsAndBytesConfig

from tests.simulated.device import observed
from tests.support.dpo import assert_matches_dpo_oracle, make_dpo
from tests.support.models import flat, tiny_model, tiny_tokenizer
from tests.support.sft import assert_matches_sft_oracle, make_sft
from tests.support.training import (
    assert_matches_oracle,
    failing_in_backward,
    logged,
    make_config,
    make_trainer,
    scripted,
    spread_reward,
)
from umbel import GRPOConfig, GRPOTrainer, Learner, SFTConfig, SFTTrainer
from umbel.cli import main
from umbel.learning.pack import as_sample
from umbel.trainers.grpo.objective import Objective
from umbel.types import Sequence

MIB = 2**20
SAVINGS = ["activation_offloading", "tiled_mlp"]
SIZES = {"hidden_size": 256, "intermediate_size": 768, "head_dim": 64, "num_hidden_layers": 6, "vocab_size": 2048}
LORA = {"peft_config": LoraConfig(r=16, target_modules="all-linear", lora_dropout=0.05)}
METHODS = {"full": {}, "LoRA": LORA, "QLoRA": LORA | {"quantization_config": BitsAndBytesConfig(load_in_4bit=True)}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    tiny_model("qwen3", **SIZES, max_position_embeddings=4096, initializer_range=0.02).bfloat16().save_pretrained(path)
    tiny_tokenizer().save_pretrained(path)
    return str(path)


@pytest.fixture
def limit(card, monkeypatch):
    """Call it to leave the card so many MiB, beside what earlier tests still hold. It returns those bytes."""
    monkeypatch.setattr("transformers.modeling_utils.caching_allocator_warmup", lambda *_: None)  # it needs 1.2 GB
    torch.compiler.reset()

    def set_free(mebibytes):
        while gc.collect():
            pass
        held = torch.cuda.memory_allocated()
        card.total_memory = held + int(mebibytes * MIB)
        return held

    return set_free


def letters(count, seed):
    return "".join(random.Random(seed).choices("cdefghijk", k=count))


def predicted_over_measured(trainer, held):
    torch.cuda.reset_peak_memory_stats()
    trainer.train()
    ratio = trainer.memory_plan.peak / (torch.cuda.max_memory_allocated() - held)
    print(f"{trainer.memory_plan}\npredicted over measured: {ratio:.3f}")
    assert trainer.memory_plan.ceiling is None
    return ratio


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("tokens", "checkpoints"),
    [(512, True), *(pytest.param(*each, marks=pytest.mark.exhaustive) for each in [(4096, True), (1024, False)])],
)
def test_the_plan_predicts_the_peak_of_training(folder, limit, tmp_path, method, tokens, checkpoints):
    """In small packs the weights dominate, and in large ones the activations."""
    held, count = limit(2000), 2 * tokens // 128
    rows = [{"text": letters(127, seed)} for seed in range(2 * count)]
    options = {"max_tokens_per_microbatch": tokens, "gradient_checkpointing": checkpoints, "torch_compile": False}
    args = SFTConfig(tmp_path, per_device_train_batch_size=count, save_strategy="no", num_train_epochs=1, **options)
    trainer = SFTTrainer(folder, args, train_dataset=rows, **METHODS[method])
    assert predicted_over_measured(trainer, held) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("method", "names"),
    [
        pytest.param(*each, marks=[pytest.mark.exhaustive] * (each != ("QLoRA", SAVINGS)))
        for each in product(METHODS, [SAVINGS, SAVINGS[:1], SAVINGS[1:]])
    ],
    ids=str,
)
def test_the_plan_predicts_the_peak_with_offloading_and_tiling(folder, limit, tmp_path, method, names):
    held, rows = limit(2000), [{"text": letters(127, seed)} for seed in range(16)]
    options = {"max_tokens_per_microbatch": 1024, "torch_compile": False, **dict.fromkeys(names, True)}
    options |= {"per_device_train_batch_size": 16 if method == "full" else 8, "save_strategy": "no", "max_steps": 2}
    trainer = SFTTrainer(folder, SFTConfig(tmp_path, **options), train_dataset=rows, **METHODS[method])
    assert predicted_over_measured(trainer, held) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    "method", ["full", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("LoRA", "QLoRA"))]
)
def test_the_plan_predicts_the_peak_of_grpo_with_default_options(folder, limit, tmp_path, method):
    """The card is so small that the plan bounds both the packs and the KV cache."""
    held, rows = limit(160 if method == "full" else 72), [{"prompt": letters(250, seed)} for seed in range(64)]
    batch = {"per_device_train_batch_size": 64, "num_generations": 2, "max_completion_length": 6}
    args = GRPOConfig(tmp_path, max_steps=2, save_strategy="no", **batch)
    trainer = GRPOTrainer(folder, spread_reward, args, rows, **METHODS[method])
    assert 512 <= trainer.memory_plan.pack_tokens < 4096
    assert predicted_over_measured(trainer, held) == pytest.approx(1, abs=0.15)


def test_a_run_that_cannot_fit_stops_before_it_takes_any_memory_and_its_advice_works(folder, limit, tmp_path):
    held, rows = limit(64), [{"prompt": "say"}] * 8
    args = GRPOConfig(tmp_path, max_steps=1, max_completion_length=8, save_strategy="no")
    with pytest.raises(ValueError, match=r"(?s)needs at least.*optimizer state.*would make it fit.*--use_peft"):
        GRPOTrainer(folder, spread_reward, args, rows)
    assert torch.cuda.memory_allocated() == held
    assert GRPOTrainer(folder, spread_reward, args, rows, **LORA).train().global_step == 1


def test_an_evaluation_that_cannot_fit_says_so(folder, limit, tmp_path):
    limit(11)
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "say"}))
    flags = ["--dataset_name", str(tmp_path / "rows.jsonl"), "--reward_funcs", "tests.support.training.spread_reward"]
    with pytest.raises(SystemExit, match=r"(?s)needs at least.*weights.*--load_in_4bit"):
        main(["eval", "--model_name_or_path", folder, *flags])


def test_explicit_budgets_win(limit):
    limit(100)
    trainer = make_trainer(use_cpu=False, max_tokens_per_microbatch=20, generation_memory_gb=0.001)
    packs, plan = [], trainer.plan_step
    trainer.plan_step = lambda data: packs.extend(plan(data)) or packs
    trainer.train()
    assert len(packs) > 2 and trainer.sampler.backend.budget.total == int(0.001 * 2**30)


def test_by_default_a_step_is_one_pack_and_sampling_gets_most_of_the_card():
    trainer = make_trainer(use_cpu=False, per_device_train_batch_size=2, gradient_accumulation_steps=8)
    packs, plan = [], trainer.plan_step
    trainer.plan_step = lambda data: packs.extend(plan(data)) or packs
    trainer.train()
    assert len(packs) == 1 and trainer.sampler.backend.budget.total > 70 * 2**30
    assert logged(trainer, "sampling/preemptions") == [0] and logged(trainer, "tokens_per_second/sampling")[0] > 0


def test_preemptions_are_logged():
    options = {"generation_memory_gb": 4e-4, "max_completion_length": 200, "generation_kwargs": {"eos_token_id": 999}}
    trainer = make_trainer(use_cpu=False, **options)
    trainer.train()
    assert logged(trainer, "sampling/preemptions")[0] > 0


def test_sampling_shrinks_if_something_else_takes_the_memory(limit, card, caplog):
    limit(100)
    trainer = make_trainer(use_cpu=False)
    card.taken += 60 * MIB
    with caplog.at_level(logging.WARNING, "umbel"):
        trainer.train()
    assert trainer.sampler.backend.budget.total < 40 * MIB and "has taken memory" in caplog.text


LONG = scripted(*([3 + (number * place) % 20 for place in range(150 + number)] for number in range(1, 9)))


def long_run(**options):
    """Its one pack has 1,240 tokens, whose activations take far more memory than the weights."""
    model = tiny_model(intermediate_size=2048, initializer_range=0.05)
    return make_trainer(LONG, model, use_cpu=False, **{"generation_backend": "generate"} | options)


def peak_of_training(trainer):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    trainer.train()
    return torch.cuda.max_memory_allocated() - before


def test_only_as_many_layers_keep_their_activations_as_there_is_room_for(folder, limit, tmp_path):
    def run(mebibytes, **options):
        held, rows = limit(mebibytes), [{"text": letters(127, seed)} for seed in range(16)]
        options |= {"per_device_train_batch_size": 16, "max_steps": 1, "torch_compile": False, "save_strategy": "no"}
        trainer = SFTTrainer(folder, SFTConfig(tmp_path, **options), train_dataset=rows)
        torch.cuda.reset_peak_memory_stats()
        trainer.train()
        return (torch.cuda.max_memory_allocated() - held) / MIB, flat(trainer.model.parameters()).detach().cpu()

    (least, expected), (most, _) = run(2000, max_tokens_per_microbatch=4096), run(2000)
    peak, weights = run(size := 1.4 * least + 0.5 * (most - least))
    assert least + 10 < peak < min(most - 10, 0.8 * size)
    assert torch.equal(weights, expected)


def test_a_pack_that_runs_out_of_memory_with_kept_activations_recomputes_them():
    trainer = long_run(gradient_checkpointing=True)
    failing_in_backward(trainer.model, calls={1})
    trainer.train()
    assert trainer.memory_plan.ceiling is None and not trainer.memory_plan.has_kept
    assert_matches_oracle(trainer)


def test_a_pack_that_runs_out_of_memory_is_halved_and_the_update_is_the_same(card, caplog):
    options = {"max_steps": 3, "beta": 0.1, "use_adaptive_entropy": True, "entropy_target": 9.0, "num_iterations": 2}
    options |= {"importance_weighted_advantages": True}
    trainer, roomy = long_run(**options), long_run(**options)
    needed = peak_of_training(roomy)
    card.taken += card.free - int(0.4 * needed)  # something takes memory after the plan is made
    with caplog.at_level(logging.WARNING, "umbel"):
        trainer.train()
    card.reset()

    assert caplog.text.count("ran out of memory") == 2 and trainer.memory_plan.ceiling < 400
    assert_matches_oracle(trainer)
    for name in ("entropy", "kl", "samples/kept_ratio", "policy_loss"):
        assert logged(trainer, name) == pytest.approx(logged(roomy, name), rel=1e-3, abs=1e-6)


def test_a_backward_pass_that_fails_halfway_leaves_nothing_behind():
    trainer = make_dpo(use_cpu=False, max_steps=2, per_device_train_batch_size=8, max_tokens_per_microbatch=90)
    failing_in_backward(trainer.model, calls={2})
    trainer.train()
    assert trainer.memory_plan.ceiling <= 45
    assert_matches_dpo_oracle(trainer)


def test_scoring_and_evaluating_retry_too(monkeypatch):
    trainer, loss = make_trainer(use_cpu=False, beta=0.1), Objective.__call__
    expected = trainer.evaluate([{"prompt": "say", "number": 0}] * 2)

    def small_only(samples):
        if len(samples) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")

    trainer.ref_model.register_forward_pre_hook(lambda *_: small_only([] if trainer.memory_plan.ceiling else "many"))
    monkeypatch.setattr(
        Objective, "__call__", lambda self, samples, scores: small_only(samples) or loss(self, samples, scores)
    )
    found = trainer.evaluate([{"prompt": "say", "number": 0}] * 2)
    assert trainer.memory_plan.ceiling and found["eval_entropy"] == pytest.approx(expected["eval_entropy"], rel=1e-5)


class Counting(GRPOTrainer):
    """It changes its state in place, in a step that may then fail."""

    def plan_step(self, data):
        self.planned += 1
        return super().plan_step(data)

    def state_dict(self):
        return super().state_dict() | {"planned": self.planned}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.planned = state.get("planned", torch.zeros(()))


def test_a_sample_that_cannot_fit_saves_the_run_as_it_stood_before_that_step(tmp_path):
    options = {"use_cpu": False, "max_steps": 4, "num_iterations": 2, "output_dir": tmp_path, "disable_dropout": False}
    models = (tiny_model(attention_dropout=0.3) for _ in range(3))
    unbroken, stopped, resumed = (make_trainer(model=model, kind=Counting, **options) for model in models)
    torch.manual_seed(0)
    unbroken.train()
    failing_in_backward(stopped.model, calls=range(4, 100))
    torch.manual_seed(0)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        stopped.train()
    assert "does not fit" in caught.value.__notes__[0] and "Step 3 is saved" in caught.value.__notes__[-1]

    resumed.train(resume_from_checkpoint=True)
    torch.testing.assert_close(flat(resumed.model.parameters()), flat(unbroken.model.parameters()), rtol=0, atol=1e-6)
    assert resumed.planned == 4 and resumed.memory_plan.ceiling is None


def test_the_bound_on_packs_falls_with_every_retry():
    trainer = make_trainer(use_cpu=False)
    units = [[as_sample(Sequence([3] * 50, [4] * 50))] for _ in range(2)]
    trainer.memory_plan.ceiling = 40
    trainer._learner._recover_from_oom(torch.OutOfMemoryError(), units)
    assert trainer.memory_plan.ceiling == 20


def test_a_batch_size_that_is_set_for_the_reference_bounds_its_packs():
    trainer, units = make_dpo(use_cpu=False), [[as_sample(Sequence([n] * 50, [4] * 50))] for n in range(3, 11)]
    with trainer._batches(1):
        assert len(trainer._learner.split(units)) == 4
    assert len(trainer._learner.split(units)) == 1


@pytest.mark.parametrize("has_run_out", [False, True])
def test_a_resumed_run_keeps_its_budgets_on_a_card_with_more_free_memory(limit, tmp_path, has_run_out):
    options = {"max_steps": 3, "bf16": True, "output_dir": tmp_path}
    limit(2000 if has_run_out else 48)
    unbroken = long_run(save_strategy="steps", save_steps=1, max_completion_length=8, **options)
    failing_in_backward(unbroken.model, calls={1} if has_run_out else ())
    unbroken.train()
    limit(4000)
    resumed, afresh = (long_run(max_completion_length=8, **options) for _ in range(2))
    assert resumed.memory_plan.state_dict() != unbroken.memory_plan.state_dict()
    resumed.train(tmp_path / "checkpoint-1")
    afresh.train()

    assert resumed.memory_plan.state_dict() == unbroken.memory_plan.state_dict()
    assert torch.equal(flat(resumed.model.parameters()), flat(unbroken.model.parameters()))
    assert not torch.equal(flat(afresh.model.parameters()), flat(unbroken.model.parameters()))


def test_a_resume_on_a_smaller_card_says_that_it_will_round_differently(limit, tmp_path, caplog):
    long_run(output_dir=tmp_path, save_strategy="steps", save_steps=1).train()
    limit(48)
    resumed = long_run(output_dir=tmp_path, max_steps=2)
    with caplog.at_level(logging.WARNING, "umbel"):
        resumed.train(resume_from_checkpoint=True)
    assert "differ by rounding" in caplog.text and resumed.memory_plan.pack_tokens < 1240


def one_pass(model, tokens, **options):
    """Return a learner, and a function that runs one pack forward and backward."""
    args = make_config(use_cpu=False, gradient_checkpointing=True, max_tokens_per_microbatch=tokens, **options)
    learner = Learner(model, args, tiny_tokenizer())
    rows = [Sequence([3 + number], [4, 5] * 63) for number in range(tokens // 128)]
    return learner, lambda: learner.forward_backward(learner.pack(rows, lambda _, scores: scores.logprobs.sum()))


def test_offloading_takes_a_deep_models_peak_below_60_percent(limit):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
    held = limit(2000)
    learner, run = one_pass(tiny_model(num_hidden_layers=48, **sizes), 1024, activation_offloading=True)

    def peak():
        learner.model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated() - held

    offloaded = peak()
    learner.memory.thresholds.clear()
    ratio = offloaded / peak()
    print(f"with offloading over without: {ratio:.3f}")
    assert ratio < 0.6


def test_copies_overlap_the_layers_in_order_and_reuse_their_pinned_memory(monkeypatch):
    _, run = one_pass(tiny_model(num_hidden_layers=3), 128, activation_offloading=True)
    run()
    empty, compute = torch.empty, torch.cuda.current_stream()
    monkeypatch.setattr(
        torch, "empty", lambda *sizes, pin_memory=None, **rest: empty(*sizes, **rest) if not pin_memory else 1 / 0
    )
    with observed() as events:
        run()

    def letter(kind, name):
        return ("(" if name[1] is compute else ")") if kind == "stream wait" else kind[0]

    # The side stream waits at "(", and the compute stream at ")". The letters are launches, downloads and uploads.
    trace = re.sub(r"l[lu]*", "l", "".join(letter(*each) for each in events)).strip("ul")
    assert re.fullmatch(r"(\(dl\)){3}l\(u\)(\(ul\)){2}", trace), trace


def test_layers_stay_on_the_device_if_the_host_runs_out_of_memory(monkeypatch, caplog):
    frees = iter([2**30])
    monkeypatch.setattr("umbel.modeling.offloading.host_bytes", lambda: next(frees, 0))
    trainer = make_sft(use_cpu=False, gradient_checkpointing=True, activation_offloading=True)
    with observed() as events:
        trainer.train()
    assert [kind for kind, _ in events].count("download") == 1 and "not offloaded" in caplog.text
    assert_matches_sft_oracle(trainer)


def test_a_sample_that_runs_out_of_memory_is_offloaded_and_then_tiled_and_a_resume_remembers(tmp_path, caplog):
    options = {"use_cpu": False, "gradient_checkpointing": True, "per_device_train_batch_size": 1}
    options |= {"output_dir": tmp_path, "save_strategy": "steps", "save_steps": 1}
    trainer = make_sft(tiny_model(num_hidden_layers=3), **options)
    failing_in_backward(trainer.model, calls={1, 2, 3})  # The first failure only stops layers keeping activations.
    trainer.train()
    assert re.findall(r"runs again with `(\w+)`", caplog.text) == SAVINGS
    assert_matches_sft_oracle(trainer)

    resumed = make_sft(tiny_model(num_hidden_layers=3), **options, max_steps=2)
    resumed.train(resume_from_checkpoint=True)
    assert resumed.memory_plan.thresholds == trainer.memory_plan.thresholds == dict.fromkeys(SAVINGS, 5)


@pytest.mark.usefixtures("every_layer_recomputed")
def test_a_row_that_fits_only_with_both_options_trains_by_default(limit, caplog):
    rows = [{"prompt": "q", "completion": letters(length, 0)} for length in (9, 1000)]
    options = {"use_cpu": False, "gradient_checkpointing": True, "per_device_train_batch_size": 2, "max_length": 1024}
    limit(64)
    model = tiny_model(intermediate_size=4096, num_hidden_layers=3, initializer_range=0.05)
    model.config.max_position_embeddings = 1024
    trainer = make_sft(model, rows, **options)
    assert trainer.memory_plan.expected == SAVINGS and trainer.fast_paths["tiled_mlp"]
    trainer.train()
    assert "ran out of memory" not in caplog.text and caplog.text.count("To fit on the GPU") == 2
    limit(2000)
    assert_matches_sft_oracle(trainer)


@pytest.mark.parametrize(
    "ending", ["error", *(pytest.param(each, marks=pytest.mark.exhaustive) for each in ("none", "signal"))]
)
def test_the_optimizers_state_is_on_the_host_only_during_sampling(tmp_path, ending):
    options = {"use_cpu": False, "optim": "adamw_torch_fused", "learning_rate": 1e-3, "max_steps": 3}
    options |= {"output_dir": tmp_path, "max_completion_length": 2, "torch_compile": False}
    options |= {"generation_backend": "auto" if ending == "none" else "generate"}
    seen = []

    def places():
        return {each["exp_avg"].device.type for each in trainer.optimizer.state.values()}

    def reward(completion_ids, **_):
        seen.append(places())
        if trainer.state.global_step == 1 and ending == "error":
            raise ZeroDivisionError
        if trainer.state.global_step == 1 and ending == "signal":
            os.kill(os.getpid(), signal.SIGTERM)
        return spread_reward(completion_ids)

    trainer = make_trainer(rewards=reward, offload_optimizer_for_sampling=True, **options)
    with nullcontext() if ending == "none" else pytest.raises((Exception, SystemExit)):
        trainer.train()
    assert seen[-1] == {"cpu"} and places() == {"cuda"}
    if ending != "none":
        trainer = make_trainer(**options)
        with warnings.catch_warnings(action="ignore"):  # The reward has another name.
            trainer.train(resume_from_checkpoint=True)
        assert len(trainer.rollouts) == {"error": 2, "signal": 1}[ending]
    (plain := make_trainer(**options | {"output_dir": tmp_path / "plain"})).train()
    assert torch.equal(flat(trainer.model.parameters()), flat(plain.model.parameters()))


def test_a_learner_finds_the_optimizer_of_your_own_loop():
    learner, run = one_pass(tiny_model(), 128, offload_optimizer_for_sampling=True)
    optimizer = torch.optim.AdamW(learner.model.parameters())
    run()
    optimizer.step()
    state, before = optimizer.state[learner.model.lm_head.weight], torch.cuda.memory_allocated()
    learner.make_room_to_sample()
    assert before - torch.cuda.memory_allocated() == 2 * learner.memory.needs.policy.trained
    run()
    assert state["exp_avg"].is_cuda
