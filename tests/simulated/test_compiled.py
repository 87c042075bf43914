"""Dynamo's view of the default run on a GPU: which layers are compiled, into how many graphs, and how often."""

import random

import pytest
import torch
from peft import LoraConfig
from torch._dynamo.utils import counters
from transformers import TrainerCallback

from tests.support.models import assert_scores_match, random_pairs, relative_error, tiny_model
from tests.support.routing import assert_matches_replaying_oracle, make_replaying
from tests.support.sampling import assert_drawn_as_alone, run_engine, varied_requests
from tests.support.sft import assert_matches_sft_oracle, make_sft, train_sft
from tests.support.training import assert_matches_oracle, logged, make_trainer, train, update
from tests.support.vision import on_images, prompts_of
from tests.test_gpu import paths_off
from umbel.generation import Engine, Sampling
from umbel.kernels.compiler import graphs_compiled
from umbel.modeling import attention, tiling
from umbel.scoring import Scorer

pytestmark = [pytest.mark.compiles, pytest.mark.usefixtures("every_layer_recomputed")]


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()
    counters.clear()


@pytest.mark.parametrize(
    "adapter",
    [pytest.param(None, marks=pytest.mark.exhaustive), LoraConfig(target_modules="all-linear", lora_dropout=0.05)],
    ids=["full", "LoRA"],
)
def test_every_checkpointed_layer_runs_compiled_and_fifty_lengths_compile_nothing_more(adapter, monkeypatch):
    eager, route = [], attention.AttentionOptions

    def noting(*arguments, **keywords):
        if not torch.compiler.is_compiling():
            eager.append(torch.is_grad_enabled())
        return route(*arguments, **keywords)

    lengths = [100, *random.Random(0).sample([*range(1, 250), *range(250, 400, 3)], 46), 128, 256, 257, 384]
    rows = [{"prompt": "q", "completion": "c" * length} for length in lengths]
    options = {"use_cpu": False, "bf16": True, "gradient_checkpointing": True, "disable_dropout": False}
    model, extra = tiny_model("qwen3", num_hidden_layers=3), {"peft_config": adapter}
    trainer = make_sft(model, rows, extra, per_device_train_batch_size=1, max_steps=51, **options)
    monkeypatch.setattr(attention, "AttentionOptions", noting)
    trainer.train()

    assert paths_off(trainer) == {} and eager == [] and not counters["graph_break"]
    assert logged(trainer, "recompiles") == [0] * 51


@pytest.mark.exhaustive
def test_compiled_passes_alternate_between_whole_and_tiled_mlps(monkeypatch):
    rows = [{"prompt": "q", "completion": "c" * length} for length in (20, 300, 30, 280)]
    options = {"use_cpu": False, "gradient_checkpointing": True, "per_device_train_batch_size": 1, "max_steps": 4}
    trainer, steps, run = make_sft(tiny_model(max_position_embeddings=512), rows, **options), set(), tiling._Tiled._run
    trainer.memory_plan.thresholds["tiled_mlp"] = 256
    monkeypatch.setattr(tiling._Tiled, "_run", lambda *args: steps.add(trainer.state.global_step) or run(*args))
    trainer.train()
    assert steps == {1, 3} and paths_off(trainer) == {}
    assert logged(trainer, "recompiles")[2] == logged(trainer, "recompiles")[3]
    assert_matches_sft_oracle(trainer)


@pytest.mark.exhaustive
def test_tiled_mlps_are_compiled_once_for_all_lengths():
    rows = [{"prompt": "q", "completion": "c" * length} for length in (100, 3, 255, 256, 257, 400, 31)]
    options = {"use_cpu": False, "gradient_checkpointing": True, "tiled_mlp": True, "activation_offloading": True}
    extra = {"peft_config": LoraConfig(target_modules="all-linear", lora_dropout=0.05)}
    options |= {"bf16": True, "disable_dropout": False, "per_device_train_batch_size": 1, "max_steps": 7}
    trainer = make_sft(tiny_model("qwen3"), rows, extra, **options)
    trainer.train()
    assert paths_off(trainer) == {} and logged(trainer, "recompiles") == [0] * 7


FURTHER = [
    pytest.param(each, marks=pytest.mark.exhaustive)
    for each in ("gemma4-shared-keys", "gpt-oss-sinks", "llama4-chunks")
]


@pytest.mark.parametrize(
    "name", [pytest.param("gemma2-soft-caps", marks=pytest.mark.exhaustive), "qwen3.5-delta-net", *FURTHER]
)
def test_compiled_layers_give_the_oracles_update(name):
    trainer = train(model=tiny_model(name), use_cpu=False, gradient_checkpointing=True)
    assert list(paths_off(trainer)) == ["speculative_decoding"] * ("delta-net" in name)
    assert bool(counters["graph_break"]) == ("delta-net" in name)  # a scan runs between graphs
    assert_matches_oracle(trainer)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["qwen3-moe", "glm4-moe"])
def test_routing_replay_breaks_no_graph_and_compiles_nothing_more(name):
    trainer = make_replaying(name, use_cpu=False, gradient_checkpointing=True, max_steps=4, num_draft_tokens=0)
    trainer.train()
    assert list(paths_off(trainer)) == ["speculative_decoding"] and not counters["graph_break"]
    assert logged(trainer, "recompiles")[1:] == [0] * 3
    assert_matches_replaying_oracle(trainer)


def test_a_mixtures_layers_are_one_graph_with_its_balancing_loss():
    options = {"gradient_checkpointing": True, "router_aux_loss_coef": 0.5}
    on_cpu, compiled = (train_sft(tiny_model("qwen3-moe"), use_cpu=each, **options) for each in (True, False))
    assert paths_off(compiled) == {} and not counters["graph_break"] and logged(compiled, "aux_loss")[0] > 0
    assert relative_error(update(compiled.model, compiled.start), update(on_cpu.model, on_cpu.start)) < 1e-4


@pytest.mark.exhaustive
def test_compiled_layers_read_images_both_ways():
    trainer = train(**on_images("gemma4-two-way", gradient_checkpointing=True, use_cpu=False))
    assert paths_off(trainer) == {}
    assert_matches_oracle(trainer, prompts_of("gemma4-two-way", "cuda"))


def test_layers_of_one_kind_share_one_graph():
    types = ["sliding_attention", "full_attention"] * 4
    model = tiny_model("qwen2-window", num_hidden_layers=8, layer_types=types, initializer_range=0.1).cuda()
    scorer = Scorer(model)
    before = graphs_compiled()
    assert_scores_match(scorer, random_pairs(3, [4, 9], [2, 8]), 1.0)
    assert scorer.fast_paths["compiled_layers"] and 0 < graphs_compiled() - before <= 2


def test_a_second_rollout_of_other_sizes_compiles_nothing():
    model, proof, counts = tiny_model("qwen3", num_hidden_layers=4).cuda(), None, []
    sampling = Sampling(max_tokens=9, stop_ids=(2,), top_k=9, top_p=0.9)
    for seed, (count, group) in enumerate([(20, 4), (70, 7), (3, 1), (130, 65)]):
        with Engine(model, sampling, proof=proof) as engine:
            assert_drawn_as_alone(model, sampling, run_engine(engine, varied_requests(count, group, 9, seed)))
        proof = engine.proof
        counts.append(graphs_compiled())
    assert all(proof.fast_paths.values()) and not counters["graph_break"]
    assert counts[0] > 0 and counts[1:] == counts[:1] * 3


def test_fast_paths_and_the_metrics_follow_what_happens_after_start_up():
    class Meddling(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 1:
                model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output + 0)
            if state.global_step == 2:
                torch.compiler.set_stance("force_eager")

    trainer = make_trainer(use_cpu=False, max_steps=3, extra={"callbacks": [Meddling()]})
    assert paths_off(trainer) == {}
    with torch.compiler.set_stance("default"), pytest.raises(RuntimeError, match="FlexAttention was not compiled"):
        trainer.train()
    assert logged(trainer, "recompiles")[0] == 0 < logged(trainer, "recompiles")[1]
    assert "ran a layer eagerly" in trainer.fast_paths["compiled_decoding"].reason
