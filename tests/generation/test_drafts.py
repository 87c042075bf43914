"""Speculative decoding changes the number of steps, and never a completion."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from tests.support.distillation import tiny_teacher
from tests.support.models import tiny_model
from tests.support.real_shapes import meta_model
from tests.support.sampling import assert_drawn_as_alone, run_engine, varied_requests
from umbel.generation import Engine, Mixture, Request, Sampling, WaveBudget
from umbel.generation.engine.draft_count import DraftCount, StepCost
from umbel.generation.engine.drafts import Drafter
from umbel.generation.engine.rows import Row
from umbel.generation.engine.runner import Runner
from umbel.modeling.target import Target

COLD = Sampling(60, temperature=0.2)  # A random model then repeats itself, so that drafts are accepted.


def ids_of(engine, requests):
    with engine:
        return [completion.ids for _, completion in run_engine(engine, requests)]


@pytest.fixture(scope="module")
def checked():
    model = tiny_model("gemma2-soft-caps")
    return model, {drafts: Engine(model, COLD, num_draft_tokens=drafts).proof for drafts in (0, 1, 4, 15)}


@settings(max_examples=15, deadline=None, derandomize=True)
@given(
    sampling=st.builds(
        Sampling,
        max_tokens=st.just(30),
        stop_ids=st.sampled_from([(), (2,), (2, 9, 20)]),
        temperature=st.sampled_from([0.05, 0.3, 1.0]),
        top_k=st.sampled_from([0, 2, 10]),
        top_p=st.sampled_from([1.0, 0.5]),
        min_p=st.sampled_from([0.0, 0.3]),
        greedy=st.booleans(),
        max_length=st.sampled_from([None, 85]),
    ),
    drafts=st.sampled_from([1, 4, 15]),
    pages=st.sampled_from([1, 12, 1000]),
    seed=st.integers(0, 99),
)
def test_drafts_change_no_completion(checked, sampling, drafts, pages, seed):
    (model, proofs), requests = checked, varied_requests(6, group=3, longest=30, seed=seed)
    budget = WaveBudget(pages * 4096 * 4 // 3 + 4, 256, prefilled_token=1, logits_row=1)
    plain, drafted = (ids_of(Engine(model, sampling, budget, proof=proofs[count]), requests) for count in (0, drafts))
    assert drafted == plain


@pytest.mark.parametrize(
    "name", ["llama", "gpt2-learned-positions", "gemma4-shared-keys", "llama4-chunks", "qwen3-moe"]
)
def test_with_drafts_a_completion_is_the_models_own(name):
    model = get_peft_model(
        tiny_model(name), LoraConfig(target_modules=r".*attn[.].*_proj", init_lora_weights=False)
    ).get_base_model()
    with Engine(model, COLD, num_draft_tokens=3) as engine:
        pairs = run_engine(engine, varied_requests(6, group=3, longest=60))
        # A later turn reads the cached pages of an earlier one, which must hold no key of a rejected draft.
        pairs += run_engine(engine, [Request([*r.ids, *c.ids, 9], r.seed + 10, 20) for r, c in pairs])
    assert_drawn_as_alone(model, COLD, pairs)
    assert engine.counts["tokens"] > 1.1 * engine.counts["passes"]


def test_drafts_stop_at_the_last_learned_position():
    model, request = tiny_model("gpt2-learned-positions", max_position_embeddings=40), Request([7, 8] * 9, 0)
    plain, drafted = (ids_of(Engine(model, COLD, num_draft_tokens=count), [request]) for count in (0, 6))
    assert drafted == plain and len(plain[0]) == 41 - 18


def test_drafts_with_a_teacher_and_across_new_weights():
    def sample(drafts):
        model = tiny_model()
        with Engine(model, replace(COLD, mixture=Mixture(tiny_teacher(), 0.3)), num_draft_tokens=drafts) as engine:
            futures = [engine.submit(Request([7, 8, 9], seed)) for seed in range(4)]
            for _ in range(9):
                engine.step()
            engine.load_weights(version=1)
            return [future.result() for future in futures]

    for plain, drafted in zip(sample(0), sample(3), strict=True):
        assert drafted.ids == plain.ids and list(drafted.versions) == sorted(drafted.versions)
        assert set(drafted.versions) == {0, 1}


def row_of(prompt, drawn, logprob=-1.0):
    return Row([*prompt, *drawn], 0, 100, logprobs=[logprob] * len(drawn))


def proposed(running, ended=()):
    drafter = Drafter(1000, torch.device("cpu"))
    drafter.note_ended(ended)
    return drafter.propose(torch.from_numpy(drafter.load(running)), 3)[0, 1:, -1].tolist()


def test_where_drafts_come_from():
    prompt, own = [5, 6, 7, 8, 9], row_of([1, 2], [30, 31])
    assert proposed([row_of(prompt, [5, 6])]) == [7, 8, 9]
    assert proposed([row_of([1], [20, 21, 22, 23, 20])]) == [21, 22, 23]
    assert proposed([own, row_of([1, 2], [30, 31, 32, 33, 34])]) == [32, 33, 34]
    assert proposed([own], ended=[row_of([1, 2], [30, 31, 32, 33, 34])]) == [32, 33, 34]
    assert min(proposed([row_of([5, -77, -77, 6], [5])])) >= 0  # never an image


def test_a_longer_match_then_the_own_group_then_a_likelier_token_wins():
    own = row_of([1, 2], [30, 31])
    assert proposed([own, row_of([1, 2], [30, 31, 32]), row_of([1, 2], [40, 31, 41], -0.1)])[0] == 32
    assert proposed([own, row_of([1, 2], [40, 31, 32]), row_of([3, 4], [40, 31, 41], -0.1)])[0] == 32
    assert proposed([own, row_of([1, 2], [30, 31, 32], -0.1), row_of([1, 2], [30, 31, 33])])[0] == 32


def test_the_default_drafts_only_where_steps_are_bound_by_memory():
    model = meta_model("Qwen3-1.7B", torch.bfloat16, False)
    gpu, cpu = (
        DraftCount([StepCost.of(model, Target(torch.device(kind), dtype), False)])
        for kind, dtype in (("cuda", None), ("cpu", torch.float32))
    )
    assert gpu.choose(128, [4000] * 128, [100] * 128) >= 2 and gpu.choose(16, [50] * 8, [100] * 8) == 4
    assert gpu.choose(512, [50] * 512, [100] * 512) == 0 and gpu.choose(128, [4000] * 128, [100] * 128, limit=1) == 1
    assert cpu.choose(64, [200] * 64, [100] * 64) == 0

    gpu.record(16, [2000, 20, 2, 0, 0])
    assert gpu.choose(128, [4000] * 128, [100] * 128) == 0
    gpu.record(4000, [1])
    assert gpu.choose(128, [4000] * 128, [100] * 128) >= 2


def test_a_model_whose_drafts_see_each_other_wrongly_fails_its_check(monkeypatch):
    logits = Runner.logits

    def shifted(runner, feed, keep=0):
        is_drafting = len(feed.levels) == 2 and feed.levels[1].seats.size(1) > 1
        return logits(runner, feed._replace(position_ids=feed.positions.roll(1)[None]) if is_drafting else feed, keep)

    monkeypatch.setattr(Runner, "logits", shifted)
    with pytest.raises(ValueError, match=r"cannot decode with drafts, because its logits differed.*Remove"):
        Engine(tiny_model(), COLD, num_draft_tokens=2)


@pytest.mark.parametrize(
    ("name", "sampling", "options", "message"),
    [
        ("qwen3.5-delta-net", COLD, {"num_draft_tokens": 2}, "recurrent states"),
        ("llama", replace(COLD, repetition_penalty=1.2), {"num_draft_tokens": 2}, "repetition penalty"),
        ("llama", COLD, {"num_draft_tokens": 16}, "from 0 to 15"),
        ("llama", COLD, {"kv_cache_dtype": "fp8"}, "supports 'auto' and 'int8'"),
    ],
)
def test_what_cannot_work_is_refused(name, sampling, options, message):
    with pytest.raises(ValueError, match=message):
        Engine(tiny_model(name), sampling, **options)
