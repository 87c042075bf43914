"""The generation backends that need only transformers."""

import copy
from dataclasses import replace

import pytest
import torch
from transformers import GenerationConfig

from tests.support.conformance import Conformance, Rig, engine_model
from tests.support.models import ARCHITECTURES, naive_scores, tiny_model, tiny_tokenizer
from tests.support.sampling import PROMPTS, assert_greedy_matches, make_backend, requests
from umbel.generation import EngineError, PlainGenerate, Sampling, WaveBudget
from umbel.generation.vllm.routing import Router

both = pytest.mark.parametrize("kind", ["decoder", "generate"])
every = pytest.mark.parametrize("kind", ["decoder", "generate", "continuous"])


class TestOwnBackends(Conformance):
    @pytest.fixture(params=[(kind, tied) for kind in ("decoder", "generate") for tied in (False, True)], ids=str)
    def rig(self, request):
        kind, tied = request.param
        return Rig(make_backend(kind, model := engine_model(tied)), model)


class TestContinuousBatching(Conformance):
    draws = 100

    @pytest.fixture(params=["untied", "tied"])
    def rig(self, request):
        return Rig(make_backend("continuous", model := engine_model(request.param == "tied")), model)

    def test_a_failure_is_raised(self, rig):
        rig.model.lm_head.register_forward_hook(
            lambda _module, _args, logits: 1 / (logits.size(1) != len(PROMPTS)) * logits
        )
        with pytest.raises(EngineError, match="finished 0 of 4 completions"):
            rig.generate(requests(PROMPTS), Sampling(max_tokens=3))

    def test_the_cache_is_sized_from_the_work_and_bounded(self, rig):
        def blocks(count, backend=rig.backend):
            return backend._batching_config(requests(PROMPTS[:1], count), max_tokens=8).num_blocks

        assert blocks(100) == 10 * blocks(10) <= 200
        assert blocks(10**4, make_backend("continuous", rig.model, gibibytes=0.01)) * 256 * 1024 <= 0.01 * 2**30


@pytest.mark.parametrize(
    ("name", "kind"), sorted({(name, kind) for name, a in ARCHITECTURES.items() for kind in (a.backend, "generate")})
)
def test_greedy_decoding_matches_the_models_own(name, kind):
    # Beyond the length at which its RoPE frequencies switch, this model's KV cache disagrees with its forward pass.
    assert_greedy_matches(kind, tiny_model(name), max_tokens=4 if name == "phi3-long-rope" else 12)


@both
@pytest.mark.parametrize("name", ["llama", "gemma2-soft-caps", "gpt2-learned-positions"])
def test_logprobs_are_the_scorers_while_rows_finish(kind, name):
    model = tiny_model(name)
    prompts = requests([*PROMPTS, PROMPTS[0]], repeats=5)
    sampling = Sampling(max_tokens=20, stop_ids=(2, 5, 6), temperature=0.7, top_k=20, repetition_penalty=1.2)
    completions = make_backend(kind, model).generate(prompts, sampling)

    assert len({len(completion.ids) for completion in completions}) > 4
    for prompt, completion in zip(prompts, completions, strict=True):
        assert not set(completion.ids[:-1]) & {2, 5, 6}
        assert completion.finished == (completion.ids[-1] in (2, 5, 6))
        assert completion.finished or len(completion.ids) == 20
        expected = naive_scores(model, prompt.ids, completion.ids, 0.7)[0]
        assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@every
def test_the_checkpoints_sampling_settings_neither_apply_nor_change(kind):
    model, sampling = tiny_model(), Sampling(max_tokens=8)
    expected = make_backend(kind, model).generate(requests(PROMPTS, 3), sampling)
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=0.1, top_k=2, repetition_penalty=3.0, suppress_tokens=[9, 10], max_new_tokens=2
    )
    settings = copy.deepcopy(model.generation_config)

    assert make_backend(kind, model).generate(requests(PROMPTS, 3), sampling) == expected
    assert model.generation_config == settings


@both
def test_dropout_is_off_and_checkpointing_is_left_on(kind):
    model = tiny_model("gpt2-learned-positions").train()
    model.gradient_checkpointing_enable()
    model.transformer.h[0].eval()

    def state():
        modules = [
            (m.training, getattr(m, "gradient_checkpointing", None), len(m._forward_hooks)) for m in model.modules()
        ]
        return modules, model.dtype, model.config._attn_implementation, model.config.to_dict()

    before, sampling = state(), Sampling(max_tokens=5)
    (completion,) = make_backend(kind, model).generate(requests(PROMPTS[:1]), sampling)
    assert state() == before
    without_dropout = naive_scores(model.eval(), PROMPTS[0], completion.ids)[0]
    assert completion.logprobs == pytest.approx(without_dropout.tolist(), abs=1e-4)


@both
def test_memory_does_not_grow_with_the_number_of_prompts(kind):
    model, rows = tiny_model(), []
    backend = make_backend(kind, model, gibibytes=2e-4)
    model.lm_head.register_forward_hook(lambda _module, _args, logits: rows.append(logits[..., 0].numel()))

    def largest_batch(repeats):
        rows.clear()
        assert len(backend.generate(requests(PROMPTS[:1], repeats), Sampling(max_tokens=8))) == repeats
        return max(rows)

    assert 1 < largest_batch(128) == largest_batch(512) < 128


def test_decoder_samples_do_not_depend_on_their_neighbours():
    backend, sampling = make_backend("decoder", tiny_model()), Sampling(max_tokens=12, stop_ids=(2, 5, 6))
    prompts = requests(PROMPTS, 4)
    together = [completion.ids for completion in backend.generate(prompts, sampling)]
    assert together == [backend.generate([prompt], sampling)[0].ids for prompt in prompts]


def test_decoder_prefills_each_prompt_once_and_drops_finished_rows():
    model, tokens = tiny_model(), []
    backend = make_backend("decoder", model)
    model.model.embed_tokens.register_forward_hook(lambda _module, args, _: tokens.append(args[0].numel()))
    completions = backend.generate(requests(PROMPTS, 6), Sampling(max_tokens=15, stop_ids=(2, 5, 6)))

    assert tokens[0] == sum(map(len, PROMPTS)) - 3  # one prompt begins with another
    assert sum(tokens[1:]) == sum(len(completion.ids) - 1 for completion in completions)


def test_decoder_reports_diverged_weights():
    model = tiny_model()
    backend = make_backend("decoder", model)
    model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(FloatingPointError, match="diverged"):
        backend.generate(requests(PROMPTS), Sampling(max_tokens=3))


def test_generate_ends_a_completion_at_its_stop_string():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    sampling, budget = Sampling(max_tokens=30, stop_ids=(2,)), WaveBudget.for_model(model)
    completions = PlainGenerate(model, budget, tokenizer, {"stop_strings": ["e", "t"]}).generate(
        requests(PROMPTS, 6), sampling
    )
    stops = {2, *tokenizer.convert_tokens_to_ids(["e", "t"])}

    assert {completion.ids[-1] for completion in completions} & stops - {2}
    for completion in completions:
        assert not set(completion.ids[:-1]) & stops
        assert completion.finished == (completion.ids[-1] in stops)


def test_a_completion_ends_at_its_first_stop_id():
    sampling = Sampling(max_tokens=4, stop_ids=(1, 106))
    assert sampling.completion([5, 106, 0, 0], [-1.0] * 4).ids == (5, 106)
    assert replace(sampling, stop_ids=(2,)).completion([5, 2, 2, 2], [-1.0] * 4).ids == (5, 2)
    assert not sampling.completion([5, 6, 0, 0], [-1.0] * 4).finished


def test_groups_and_later_turns_follow_their_server_and_other_prompts_take_turns():
    router, idle = Router(first=1), [0, 0, 0]
    prompts = [(3, 4, 5, last) for last in (6, 7, 6, 8, 7, 9)]
    assert [router.choose(ids, (), idle) for ids in prompts] == [1, 2, 1, 0, 2, 1]
    assert router.choose((*prompts[1], 20, 21), (), idle) == 2


def test_one_prompt_for_all_rows_spreads_over_the_servers_and_its_episodes_stay_put():
    router, loads = Router(first=0), [0, 0]
    for episode in range(400):
        loads[server := router.choose((3, 4), (), loads)] += 1
        router.remember((3, 4, 10 + episode), (), server)
    assert min(loads) > 150
    assert [router.choose((3, 4, 10 + episode, 5), (), [0, 0]) for episode in (0, 100)] == [0, 1]
