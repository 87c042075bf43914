"""The engine on a GPU: padded shapes, many steps between host syncs, and CUDA graphs."""

import logging
import random
import threading
from collections import Counter
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.simulated import device
from tests.support.distillation import tiny_teacher
from tests.support.models import ARCHITECTURES, tiny_model
from tests.support.sampling import assert_drawn_as_alone, engine_passes, run_engine, varied_requests
from umbel.generation import Engine, EngineError, Mixture, Request, Sampling, WaveBudget
from umbel.generation.engine.batch import Batch
from umbel.generation.engine.graphs import Graphs
from umbel.modeling.head import float32_head
from umbel.modeling.mixers import mixers

PLAIN = Sampling(max_tokens=40, stop_ids=(2,))
SHAPED = replace(PLAIN, temperature=1.3, top_k=20, top_p=0.9, min_p=0.02, repetition_penalty=1.4)


def kinds(events):
    return Counter(kind for kind, _ in events)


def sample_and_check(engine, model, count=8, longest=40):
    """Return how many events of each kind the sampling took."""
    with device.observed() as events:
        pairs = run_engine(engine, varied_requests(count, group=4, longest=longest))
    assert_drawn_as_alone(model, PLAIN, pairs)
    return kinds(events)


IN_CI = ("llama", "qwen3-moe", "gpt2-learned-positions", "gemma4-shared-keys", "qwen3.5-delta-net")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.exhaustive] * (name not in IN_CI))  # tests/test_gpu.py trains them all
        for name, each in ARCHITECTURES.items()
        if each.backend == "decoder"
    ],
)
def test_every_architectures_step_replays(name):
    model = tiny_model(name).cuda()
    with Engine(model, PLAIN) as engine:
        assert sample_and_check(engine, model, count=6, longest=24)["replay"] > 0
    assert [name for name, is_on in engine.fast_paths.items() if not is_on] == ["speculative_decoding"] * bool(
        mixers(model)
    )


@pytest.mark.parametrize("kv_cache_dtype", ["auto", "int8"])
def test_a_step_with_drafts_is_one_replay_without_a_host_sync(kv_cache_dtype):
    model, wanted = tiny_model("gemma2-soft-caps").cuda(), varied_requests(8, group=4, longest=150)
    sampling, results = Sampling(150, temperature=0.1, top_p=0.9), []
    for drafts in (0, 4):
        with Engine(model, sampling, num_draft_tokens=drafts, kv_cache_dtype=kv_cache_dtype) as engine:
            with device.observed() as events:
                ids = [completion.ids for _, completion in run_engine(engine, wanted)]
            results.append((ids, kinds(events)))
    (plain, without), (drafted, counts) = results
    assert (
        drafted == plain and all(engine.fast_paths.values()) and engine.counts["tokens"] > 1.5 * engine.counts["passes"]
    )
    assert 0 < counts["replay"] < 0.8 * without["replay"] and counts["sync"] <= without["sync"]


def test_replays_follow_rows_that_join_grow_wait_and_leave():
    model, sampling = tiny_model("gemma2-soft-caps").cuda(), replace(SHAPED, stop_ids=())
    budget = WaveBudget.for_model(model, 4e-4)
    with Engine(model, sampling, budget, max_rows=40) as engine:
        with device.observed() as events:
            pairs = run_engine(engine, varied_requests(30, group=7, longest=200))
        assert_drawn_as_alone(model, sampling, pairs)
    assert kinds(events)["replay"] > 10 * kinds(events)["capture"] and engine.counts["preemptions"] > 0


def test_a_graph_is_captured_anew_when_the_cache_moves():
    model = tiny_model().cuda()
    with Engine(model, PLAIN) as engine:
        for seed in range(3):  # the same shapes each time, and a cache that was sized for fewer requests
            assert_drawn_as_alone(model, PLAIN, run_engine(engine, varied_requests(4, group=4, longest=20, seed=seed)))


def test_a_shape_is_captured_once_while_rows_come_and_go(monkeypatch):
    """As with slow tools, the number of running rows rises and falls."""
    model, draw, captured, capture = tiny_model(num_hidden_layers=1).cuda(), random.Random(0), [], Graphs.capture

    def noting(graphs, step, *options):
        captured.append((step.__self__.shape, step.__self__._runner.pages))
        return capture(graphs, step, *options)

    with Engine(model, Sampling(max_tokens=3)) as engine:
        monkeypatch.setattr(Graphs, "capture", noting)
        for _ in range(3):
            earlier = len(captured)
            for count in [70, 3, 30, 65, 9]:
                run_engine(engine, [Request([7, 8], draw.getrandbits(32)) for _ in range(count)])
    assert len(captured) == len(set(captured)) == earlier and len({shape.rows for shape, _ in captured}) == 3


@pytest.mark.parametrize("drafts", [0, 2])
def test_a_later_rollout_captures_the_same_shapes_without_a_warm_up(drafts, monkeypatch):
    model, warm_ups, warm_up = tiny_model().cuda(), [], Graphs.warm_up
    with Engine(model, PLAIN, num_draft_tokens=drafts) as engine:
        first = sample_and_check(engine, model)
    monkeypatch.setattr(Graphs, "warm_up", lambda *args: warm_ups.append(warm_up(*args)))
    with Engine(model, PLAIN, proof=engine.proof) as engine:
        later = sample_and_check(engine, model)
    assert later["capture"] == first["capture"] > 0 and not warm_ups
    assert later["replay"] == first["replay"] + first["capture"]


def test_a_teacher_an_adapter_and_an_fp32_head_replay_as_they_run_on_a_cpu():
    adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model, teacher = get_peft_model(tiny_model(), adapter).get_base_model(), tiny_teacher()

    def sample(place):
        sampling = replace(SHAPED, mixture=Mixture(teacher.to(place), 0.3))
        with float32_head(model.to(place)), Engine(model, sampling) as engine:
            return [completion for _, completion in run_engine(engine, varied_requests(8, group=4, longest=30))]

    with device.observed() as events:
        for expected, ours in zip(sample("cpu"), sample("cuda"), strict=True):
            assert (ours.ids, ours.logprobs) == (expected.ids, pytest.approx(expected.logprobs, abs=1e-4))
    assert kinds(events)["replay"] > 10


@pytest.mark.interprets
def test_triton_attention_takes_three_launches_within_a_replayed_step():
    model = tiny_model("qwen2-window", num_attention_heads=2, num_key_value_heads=1).cuda()
    with Engine(model, Sampling(max_tokens=5), max_rows=3) as engine, device.observed() as events:
        assert_drawn_as_alone(model, Sampling(max_tokens=5), run_engine(engine, varied_requests(4, group=2, longest=5)))
    launches = Counter(name for _, name in events if str(name).startswith("triton"))
    assert all(engine.fast_paths.values()) and len(launches) == 3 and len(set(launches.values())) == 1


def test_most_rows_are_live_while_requests_wait(monkeypatch):
    """An idle row is computed all the same, until the next host sync."""
    model, wanted, live, step = tiny_model(num_hidden_layers=1).cuda(), varied_requests(256, 8, 120), [], Batch.step
    with Engine(model, replace(PLAIN, stop_ids=()), max_rows=32) as engine:

        def counted(batch):
            if engine._decoding.scheduler.waiting:
                live.append(batch._left > 0)
            step(batch)

        monkeypatch.setattr(Batch, "step", counted)
        engine._kernels = replace(engine._kernels, graphs=False)
        run_engine(engine, wanted)
    assert torch.cat(live).float().mean() >= 0.85 and len(live) > 300


def test_the_batch_shrinks_by_halves():
    model = tiny_model(num_hidden_layers=1).cuda()
    with Engine(model, Sampling(max_tokens=9)) as engine, engine_passes(model) as sizes:
        run_engine(engine, [Request([7, 8], seed, max_tokens=2 + seed // 2) for seed in range(128)])
    assert sizes["step"][::2] == [128, 64, 32]  # Python runs for a warm-up and a capture


FAULTS = {
    "reads a value": lambda ids: ids + 0 * ids.max().item(),
    "copies to the host": lambda ids: torch.tensor(ids.tolist()).to(ids.device),
    "indexes by a mask": lambda ids: ids[ids >= 0][None],
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_model_with_a_host_sync_runs_eagerly(caplog, fault):
    model = tiny_model().cuda()
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: (FAULTS[fault](args[0]),))
    with caplog.at_level(logging.WARNING, "umbel"), Engine(model, PLAIN) as engine:
        assert sample_and_check(engine, model)["replay"] == 0

    assert "causes a host sync" in engine.fast_paths["cuda_graphs"].reason
    assert [record.getMessage().partition(",")[0] for record in caplog.records] == ["LlamaForCausalLM decodes eagerly"]


@pytest.mark.parametrize(("capability", "dtype"), [(8, torch.bfloat16), (9, torch.bfloat16), (7, torch.float16)])
def test_experts_are_captured_on_any_card_and_never_copied(card, capability, dtype):
    card.major, sampling = capability, Sampling(max_tokens=4)
    model = tiny_model("qwen3-moe", num_hidden_layers=1, num_experts=128, num_experts_per_tok=8).to("cuda", dtype)
    with Engine(model, sampling) as engine, device.observed() as events:
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        run_engine(engine, [Request((3, 4, 5), seed) for seed in range(128)])
    copies = 128 * 8 * model.model.layers[0].mlp.experts.gate_up_proj[0].nbytes  # one for each token's each expert
    assert engine.fast_paths["cuda_graphs"] and kinds(events)["replay"] > 0
    assert (("launch", "_grouped_mm") in events) == (capability == 9)
    assert torch.cuda.max_memory_allocated() - before < 4 * copies


def during_capture(model, work, times=1):
    """Run `work` in another thread in the middle of the next captures. Return the threads and what `work` raised."""
    threads, errors = [], []

    def guarded():
        try:
            work()
        except RuntimeError as error:
            errors.append(error)

    def start(*_):
        if torch.cuda.is_current_stream_capturing() and len(threads) < times:
            threads.append(threading.Thread(target=guarded))
            threads[-1].start()
            threads[-1].join(0.2)  # unless it is held

    model.model.norm.register_forward_pre_hook(start)
    return threads, errors


@pytest.mark.parametrize(
    "work", [lambda: torch.cuda.synchronize(), lambda: torch.ones(1, device="cuda").item()], ids=["synchronize", "item"]
)
def test_another_thread_may_wait_for_the_device_during_a_capture(work):
    model = tiny_model().cuda()
    threads, errors = during_capture(model, work, times=2)  # in the start-up check, and in the rollout
    with Engine(model, PLAIN) as engine:
        assert sample_and_check(engine, model)["replay"] > 0
    for thread in threads:
        thread.join()
    assert (len(threads), errors) == (2, []) and engine.fast_paths["cuda_graphs"]


@pytest.mark.parametrize("is_old_torch", [False, True])
def test_a_capture_that_another_thread_spoils_is_tried_again(card, caplog, is_old_torch):
    model, card.keeps_capture_mode = tiny_model().cuda(), is_old_torch
    with caplog.at_level(logging.WARNING, "umbel"), Engine(model, PLAIN) as engine:
        _, errors = during_capture(model, torch.cuda.synchronize)  # by a reference that the engine cannot hold back
        assert sample_and_check(engine, model)["replay"] > 0
    assert len(errors) == len(caplog.records) == 1 and engine.fast_paths["cuda_graphs"]


def test_dropout_still_works_if_the_last_capture_failed_on_old_torch(card):
    model, card.keeps_capture_mode = tiny_model().cuda(), True
    with Engine(model, PLAIN) as engine:
        during_capture(model, torch.cuda.synchronize, times=100)
        assert sample_and_check(engine, model)["replay"] == 0
    assert "capture failed" in engine.fast_paths["cuda_graphs"].reason
    assert torch.dropout(torch.ones(100, device="cuda"), 0.5, True).count_nonzero() < 100


def test_a_generator_that_stays_in_capture_mode_gets_a_clear_error(card, monkeypatch):
    model, card.keeps_capture_mode, end = tiny_model().cuda(), True, torch.cuda.CUDAGraph.capture_end

    def spoiled(graph):
        graph.is_invalid = True
        end(graph)

    with Engine(model, PLAIN) as engine, pytest.raises(EngineError, match="Upgrade to torch"):
        monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", spoiled)
        run_engine(engine, varied_requests(4, group=4, longest=40))


def test_without_memory_for_a_graph_only_this_engine_runs_eagerly(caplog, monkeypatch):
    def refuse(*_):
        raise torch.OutOfMemoryError("no graph")

    model = tiny_model().cuda()
    with caplog.at_level(logging.WARNING, "umbel"), Engine(model, PLAIN) as engine, monkeypatch.context() as patches:
        patches.setattr(Graphs, "capture", refuse)
        assert sample_and_check(engine, model)["replay"] == 0
    assert len(caplog.records) == 1 and not engine.fast_paths["cuda_graphs"]
    with Engine(model, PLAIN, proof=engine.proof) as engine:
        assert sample_and_check(engine, model)["replay"] > 0 and engine.fast_paths["cuda_graphs"]
