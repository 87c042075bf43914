"""The engine as it runs on a GPU: padded shapes, many steps between looks, and a step that is replayed."""

import logging
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support.distillation import tiny_teacher
from tests.support.models import ARCHITECTURES, tiny_model
from tests.support.sampling import assert_drawn_as_alone, engine_passes, run_engine, varied_requests
from umbel.generation import Engine, Mixture, Request, Sampling, WaveBudget
from umbel.generation.engine.batch import Batch
from umbel.modeling.head import float32_head

PLAIN = Sampling(max_tokens=40, stop_ids=(2,))
SHAPED = replace(PLAIN, temperature=1.3, top_k=20, top_p=0.9, min_p=0.02, repetition_penalty=1.4)
DENSE = [
    name
    for name, each in ARCHITECTURES.items()
    if each.backend == "decoder" and "num_experts_per_tok" not in each.options
]


@pytest.mark.parametrize("name", DENSE)
def test_every_architectures_step_replays(cuda, name):
    graphs, model = cuda(), tiny_model(name)
    with Engine(model, PLAIN) as engine:
        before = graphs.replays
        assert_drawn_as_alone(model, PLAIN, run_engine(engine, varied_requests(6, group=3, longest=24)))
    assert engine.fast_paths["cuda_graphs"] and graphs.replays > before


@pytest.mark.parametrize("gibibytes", [None, 4e-4], ids=["roomy", "full"])
def test_replays_follow_rows_that_join_grow_wait_and_leave(cuda, gibibytes):
    graphs, model, sampling = cuda(), tiny_model("gemma2-soft-caps"), replace(SHAPED, stop_ids=())
    with Engine(model, sampling, WaveBudget.for_model(model, gibibytes), max_rows=40) as engine:
        assert_drawn_as_alone(model, sampling, run_engine(engine, varied_requests(60, group=7, longest=90)))
    assert graphs.replays > 10 * graphs.recordings


def test_a_graph_is_recorded_anew_when_the_cache_moves(cuda):
    cuda()
    model = tiny_model()
    with Engine(model, PLAIN) as engine:
        for seed in range(3):  # the same shapes each time, and a cache that was sized for fewer requests
            assert_drawn_as_alone(model, PLAIN, run_engine(engine, varied_requests(4, group=4, longest=20, seed=seed)))


def test_a_teacher_an_adapter_and_an_fp32_head_replay_as_they_run_eagerly(cuda):
    model = get_peft_model(
        tiny_model(), LoraConfig(target_modules="all-linear", init_lora_weights=False)
    ).get_base_model()
    sampling = replace(SHAPED, mixture=Mixture(tiny_teacher(), 0.3))

    def sample():
        with float32_head(model), Engine(model, sampling) as engine:
            return [completion for _, completion in run_engine(engine, varied_requests(8, group=4, longest=30))]

    eager, graphs = sample(), cuda()
    for ours, expected in zip(sample(), eager, strict=True):
        assert (ours.ids, ours.logprobs) == (expected.ids, pytest.approx(expected.logprobs, abs=1e-4))
    assert graphs.replays > 10


def test_triton_attention_within_a_replayed_step(cuda):
    cuda(triton=True)
    model, sampling = tiny_model("qwen2-window", num_attention_heads=2, num_key_value_heads=1), Sampling(max_tokens=5)
    with Engine(model, sampling, max_rows=3) as engine:
        assert_drawn_as_alone(model, sampling, run_engine(engine, varied_requests(4, group=2, longest=5)))
    assert all(engine.fast_paths.values())


def test_most_rows_are_live_while_requests_wait(cuda):
    """An idle row is computed all the same, until the host next looks."""
    cuda()
    model, wanted, live = tiny_model(), varied_requests(256, group=8, longest=120), []
    with Engine(model, replace(PLAIN, stop_ids=()), max_rows=32) as engine, pytest.MonkeyPatch.context() as patches:
        step = Batch.step

        def counted(batch):
            if engine._decoding.scheduler.waiting:
                live.append(batch._left > 0)
            step(batch)

        patches.setattr(Batch, "step", counted)
        engine.proof.kernels = replace(engine.proof.kernels, graphs=False)
        run_engine(engine, wanted)
    print(f"{torch.cat(live).float().mean():.1%} of {sum(map(len, live))} rows were live")
    assert torch.cat(live).float().mean() >= 0.85 and len(live) > 300


def test_the_batch_shrinks_by_halves(cuda):
    cuda()
    model = tiny_model()
    with Engine(model, Sampling(max_tokens=9)) as engine, engine_passes(model) as sizes:
        run_engine(engine, [Request([7, 8], seed, max_tokens=2 + seed // 2) for seed in range(128)])
    assert sizes["step"][::2] == [128, 64, 32]  # Python runs for a warm-up and a recording


@pytest.mark.parametrize("fault", ["waits", "keeps state in Python"])
def test_a_model_that_cannot_be_replayed_runs_eagerly(cuda, caplog, fault):
    graphs, model = cuda(), tiny_model()

    def waits(_module, args):
        return (torch.tensor(args[0].tolist()),)

    def keeps_state(_module, args):
        return (torch.from_numpy(args[0].numpy().copy()).clone(),)

    model.model.embed_tokens.register_forward_pre_hook(waits if fault == "waits" else keeps_state)
    with caplog.at_level(logging.WARNING, "umbel"), Engine(model, PLAIN) as engine:
        before = graphs.replays
        assert_drawn_as_alone(model, PLAIN, run_engine(engine, varied_requests(4, group=2, longest=20)))

    assert not engine.fast_paths["cuda_graphs"] and graphs.replays == before
    assert [record.getMessage().partition(",")[0] for record in caplog.records] == ["LlamaForCausalLM decodes eagerly"]


@pytest.mark.parametrize(("error", "tries_again"), [(torch.OutOfMemoryError, True), (RuntimeError, False)])
def test_a_recording_that_fails_later_loses_nothing(cuda, caplog, error, tries_again):
    graphs, model = cuda(), tiny_model()
    with caplog.at_level(logging.WARNING, "umbel"), Engine(model, PLAIN) as engine:

        def refuse(*_):
            raise error("no graph")

        graphs.record = refuse
        assert_drawn_as_alone(model, PLAIN, run_engine(engine, varied_requests(40, group=2, longest=40)))
    assert bool(engine.fast_paths["cuda_graphs"]) == engine.proof.kernels.graphs == tries_again
    assert len(caplog.records) == 1
