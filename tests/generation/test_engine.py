import gc
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support.memory import largest_tensor
from tests.support.models import VOCABULARY, tiny_model
from tests.support.sampling import (
    assert_drawn_as_alone,
    assert_follow_word_grammar,
    engine_passes,
    run_engine,
    varied_requests,
    word_grammar,
)
from umbel.generation import Engine, EngineError, Request, Sampling, WaveBudget
from umbel.generation.engine.rows import Row

PLAIN = Sampling(max_tokens=40, stop_ids=(2,))
SHAPED = replace(PLAIN, temperature=1.3, top_k=20, top_p=0.9, min_p=0.02, repetition_penalty=1.4)
PAGE_BYTES = 16 * 2 * 2 * 16 * 4  # tokens, keys and values, layers, their width, fp32


def room_for(pages, prefill=2048):
    total = pages * PAGE_BYTES * 4 // 3 + 4
    return WaveBudget(total, PAGE_BYTES // 16, prefilled_token=max(total // 4 // prefill, 1), logits_row=1)


@pytest.mark.parametrize("sampling", [PLAIN, SHAPED], ids=["plain", "shaped"])
@pytest.mark.parametrize("pages", [1000, 14, 1], ids=["roomy", "full", "too small for one row"])
@pytest.mark.parametrize("name", ["llama", "gemma2-soft-caps"])
def test_a_completion_depends_on_its_request_alone(name, pages, sampling):
    model = tiny_model(name)
    with Engine(model, sampling, room_for(pages, prefill=50), max_rows=5) as engine:
        assert_drawn_as_alone(model, sampling, run_engine(engine, varied_requests(14, group=3, longest=45)))


@pytest.mark.parametrize(("sampling", "drafts"), [(PLAIN, 3), (SHAPED, 0)], ids=["plain", "shaped"])
@pytest.mark.parametrize("pages", [1000, 14], ids=["roomy", "full"])
def test_grammars_hold_through_preemption_and_new_weights_and_leave_other_rows_alone(pages, sampling, drafts):
    model, grammar = tiny_model(), word_grammar()
    wanted = [
        replace(each, grammar=grammar, max_tokens=20) if each.seed % 4 else each for each in varied_requests(24, 6, 45)
    ]
    with Engine(model, sampling, room_for(pages, prefill=50), max_rows=5, num_draft_tokens=drafts) as engine:
        futures = list(map(engine.submit, wanted))
        while engine.step():
            engine.load_weights(engine.version + 1)
    pairs = [(request, future.result()) for request, future in zip(wanted, futures, strict=True)]
    assert_follow_word_grammar(model, sampling, pairs)
    assert_drawn_as_alone(model, sampling, [pair for pair in pairs if not pair[0].grammar])


def test_odd_heads_an_adapter_and_a_large_group():
    model = tiny_model(num_attention_heads=6, head_dim=10, hidden_size=36)
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False)).get_base_model()
    with Engine(model, PLAIN) as engine:
        assert_drawn_as_alone(model, PLAIN, run_engine(engine, varied_requests(75, group=70, longest=4)))


def test_no_token_is_computed_twice_and_a_prefill_is_bounded():
    model, wanted = tiny_model(), varied_requests(40, group=8, longest=20)
    with Engine(model, PLAIN, room_for(1000, prefill=32), max_rows=6) as engine, engine_passes(model) as sizes:
        pairs = run_engine(engine, wanted)

    starts = {tuple(request.ids[: length + 1]) for request in wanted for length in range(len(request.ids))}
    assert sum(sizes["prefill"]) == len(starts) and max(sizes["prefill"]) <= 32
    assert sum(sizes["step"]) == sum(len(completion.ids) - 1 for _, completion in pairs)


def test_finished_rows_are_replaced_at_once():
    model, wanted = tiny_model(), varied_requests(256, group=8, longest=120)
    with Engine(model, replace(PLAIN, stop_ids=()), max_rows=32) as engine, engine_passes(model) as sizes:
        pairs = run_engine(engine, wanted)

    assert sum(sizes["step"]) == sum(len(completion.ids) - 1 for _, completion in pairs)  # so all were live
    before_the_last = sizes["step"][:-120]  # the last request runs for at most this many steps
    assert sum(before_the_last) / (32 * len(before_the_last)) > 0.99 and max(sizes["step"]) == 32


def test_a_later_turn_computes_only_what_is_new():
    model, sampling = tiny_model(), Sampling(max_tokens=20)
    with Engine(model, sampling) as engine, engine_passes(model) as sizes:
        pairs = run_engine(engine, varied_requests(4, group=4, longest=40))
        for _ in range(2):
            sizes["prefill"].clear()
            pairs = run_engine(engine, [Request([*r.ids, *c.ids, 9, 8, 7], r.seed + 10) for r, c in pairs])
            assert sizes["prefill"] == [4 * (1 + 3)]  # the last token drawn had never been fed
            assert_drawn_as_alone(model, sampling, pairs)


def test_memory_follows_the_tokens_drawn_and_the_precision():
    def largest(longest, precision):
        with torch.autocast("cpu", precision, enabled=precision != torch.float32):
            engine = Engine(tiny_model(), Sampling(longest, stop_ids=(2, 5, 6)))
        with engine:
            run_engine(engine, [Request([7] * 200, seed) for seed in range(40)])
            return sum(each.nbytes for pool in engine._decoding._runner._copies[0].pools for each in pool.paged)

    assert largest(100_000, torch.float32) < (200 / 16 + 40 * 2) * 2 * PAGE_BYTES
    assert largest(9, torch.bfloat16) * 2 == largest(9, torch.float32)


def test_a_groups_prompt_is_read_once():
    with Engine(tiny_model(), Sampling(max_tokens=3)) as engine:
        engine.submit(Request([7] * 400, 0)).result()
        with largest_tensor() as largest:
            run_engine(engine, [Request([7] * 400 + [8, 9], seed) for seed in range(30)])
    assert largest.elements < 30 * 400 * 16 / 3  # a copy of the keys for each row


def test_requests_may_come_while_others_run_from_callbacks_and_from_threads():
    model, wanted, later = tiny_model(), varied_requests(12, group=2, longest=30), []
    with Engine(model, PLAIN, max_rows=4) as engine, ThreadPoolExecutor(4) as threads:
        first = engine.submit(wanted[0])
        first.add_done_callback(lambda _: later.append(engine.submit(wanted[1])))
        engine.step()
        others = list(threads.map(lambda request: engine.submit(request).result(), wanted[2:]))
        completions = [first.result(), later[0].result(), *others]
    assert_drawn_as_alone(model, PLAIN, zip(wanted, completions, strict=True))


def test_a_callback_may_wait_for_a_request_that_ends_with_its_own():
    with Engine(tiny_model(), Sampling(max_tokens=3)) as engine:
        first, second, seen = engine.submit(Request([7], 0)), engine.submit(Request([7], 1)), []
        first.add_done_callback(lambda _: seen.append(second.result(timeout=5)))
        with torch.inference_mode():
            engine.step()
        assert first.result() and seen == [second.result()]


def test_new_weights_reach_running_rows_and_no_old_key_is_kept():
    model, sampling, request = tiny_model(), Sampling(max_tokens=10, greedy=True), Request([7, 8, 9, 10], 0)
    with Engine(model, sampling) as engine:
        future = engine.submit(request)
        engine.step()
        model.load_state_dict(tiny_model(seed=1).state_dict())
        engine.load_weights(version=1)
        ids = future.result().ids
    with Engine(model, sampling) as fresh:
        assert fresh.submit(Request([*request.ids, *ids[:2]], 0, 8)).result().ids == ids[2:]
        assert fresh.submit(request).result().ids[:2] != ids[:2]
    assert engine.version == 1


def test_a_cancelled_request_frees_its_place_and_a_wait_can_time_out():
    with Engine(tiny_model(), Sampling(max_tokens=10**6), max_rows=1) as engine:
        endless, short = engine.submit(Request([7], 0)), engine.submit(Request([8], 0, max_tokens=2))
        with pytest.raises(TimeoutError):
            short.result(timeout=0.02)
        assert endless.cancel() and len(short.result().ids) == 2
        with pytest.raises(CancelledError):
            endless.result()


def test_a_failure_reaches_every_request_and_the_engine_goes_on():
    model, wanted = tiny_model(), varied_requests(3, group=1, longest=9)
    with Engine(model, PLAIN) as engine:
        futures = list(map(engine.submit, wanted))
        with model.model.layers[1].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
            futures[0].result()
        assert all(isinstance(future.exception(), ZeroDivisionError) for future in futures)
        assert_drawn_as_alone(model, PLAIN, run_engine(engine, wanted))
        unfinished = engine.submit(wanted[0])
    for call in (unfinished.result, lambda: engine.submit(wanted[0])):
        with pytest.raises(EngineError, match="closed"):
            call()


def test_closing_frees_the_cast_weights_without_the_collector():
    model, seen = tiny_model(), []
    with torch.autocast("cpu", torch.bfloat16):
        engine = Engine(model, PLAIN)
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda layer, *_: seen.append(weakref.ref(layer.weight)))
    gc.disable()
    try:
        with engine:
            future = engine.submit(Request([7, 8], 0, 3))
            assert future.result() and seen[0]().dtype == torch.bfloat16
        assert seen[0]() is None
    finally:
        gc.enable()


def test_a_completion_ends_where_the_models_positions_do():
    with Engine(tiny_model("gpt2-learned-positions", max_position_embeddings=16), Sampling(99)) as engine:
        assert len(engine.submit(Request([7] * 10, 0)).result().ids) == 7
        with pytest.raises(ValueError, match="has 17 tokens"):
            engine.submit(Request([7] * 17, 0))


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        (Request([], 0), "at least one token id"),
        (Request("hello", 0), "at least one token id"),
        (Request([[3, 4]], 0), "at least one token id"),
        (Request([3, VOCABULARY], 0), "knows only 0 to 31"),
        (Request([-100], 0), "no padding"),
        (Request([3], 0, 0), "`max_tokens` is 0"),
        (Request([3], 0.5), "`seed` is 0.5"),
    ],
)
def test_a_bad_request_is_refused_when_it_is_submitted(request_, cause):
    with Engine(tiny_model(), PLAIN) as engine, pytest.raises(ValueError, match=cause):
        engine.submit(request_)


@pytest.mark.parametrize(
    "option", [{"temperature": 0}, {"repetition_penalty": 0}, {"top_k": None}, {"stop_ids": 2}, {"stop_ids": (None,)}]
)
def test_bad_sampling_is_refused(option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}` is"):
        Engine(tiny_model(), replace(PLAIN, **option))


def test_a_proof_serves_only_its_model():
    with pytest.raises(ValueError, match="another model"):
        Engine(tiny_model("lfm2-convolution"), PLAIN, proof=Engine(tiny_model(), PLAIN).proof)


def test_all_of_a_seed_counts_and_a_limit_takes_no_memory():
    with Engine(tiny_model(), PLAIN) as engine:
        futures = [engine.submit(Request([5, 6], number << 32, 2**62)) for number in range(3)]
        assert len({future.result().ids for future in futures}) == 3


def test_a_long_completion_draws_from_one_stream():
    row, drawn = Row([5], seed=7, limit=5000), []
    while row.left:
        drawn.extend(row.uniform(700).tolist())
        row.logprobs = drawn[:]
    assert drawn == (1 - torch.rand(5000, generator=torch.Generator().manual_seed(7))).tolist()
