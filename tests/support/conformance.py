"""What every generation backend must do. A test class inherits this and provides a `rig` fixture."""

import random
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from tests.support.models import VOCABULARY, naive_logits, tiny_model
from tests.support.sampling import PROMPTS, assert_follow_word_grammar, naive_distribution, requests, word_grammar
from umbel.generation import EngineError, GenerationBackend, Request, Sampling
from umbel.generation.protocol import Batches

STOPS = (2, 5, 6)
LONG_PROMPT = tuple(7 + place * place % 23 for place in range(300))  # longer than a cache block
SHAPINGS = [{}, {"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.6}, {"min_p": 0.3}, {"repetition_penalty": 5.0}]


def engine_model(tied=False, seed=0):
    """Its heads are wide enough for vLLM's kernels, and can be split between two ranks."""
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "head_dim": 32}
    return tiny_model(seed=seed, tie_word_embeddings=tied, **sizes)


@dataclass
class Rig:
    backend: GenerationBackend
    model: torch.nn.Module

    def generate(self, prompts, sampling):
        self.backend.sync()
        completions = self.backend.generate(prompts, sampling)
        self.backend.rest()
        return completions

    @contextmanager
    def stream(self, sampling):
        self.backend.sync()
        with self.backend.stream(sampling) or Batches(self.backend.generate, sampling) as stream:
            yield stream
        self.backend.rest()

    @torch.no_grad()
    def assert_logprobs(self, prompts, completions, sampling):
        if not self.backend.renormalizes:
            sampling = Sampling(sampling.max_tokens, temperature=sampling.temperature)
        for prompt, completion in zip(prompts, completions, strict=True):
            expected = naive_sampler_logprobs(self.model, prompt.ids, completion.ids, sampling)
            assert completion.logprobs == pytest.approx(expected, abs=2e-3)


def naive_sampler_logprobs(model, prompt, completion, sampling):
    logits = naive_logits(model, prompt, completion)
    rows = (naive_distribution(row, prompt + completion[:place], sampling) for place, row in enumerate(logits))
    return [row[token].log().item() for row, token in zip(rows, completion, strict=True)]


def shaping_for(rig, options):
    """Continuous batching has no repetition penalty, and the config refuses one."""
    return {
        key: value for key, value in options.items() if (rig.backend.name, key) != ("continuous", "repetition_penalty")
    }


def results(stream, wanted):
    return [future.result() for future in [stream.submit(request) for request in wanted]]


class StreamConformance:
    def test_each_request_of_a_stream_has_its_own_limit(self, rig):
        sampling = Sampling(max_tokens=5, temperature=0.9, max_length=len(LONG_PROMPT) + 3)
        asked = [(PROMPTS[0], None), (PROMPTS[0], 1), (PROMPTS[1], 9), (LONG_PROMPT, None), (LONG_PROMPT, 2)]
        wanted = [Request(ids, 2**63 - 1 - number, limit) for number, (ids, limit) in enumerate(asked)]
        with rig.stream(sampling) as stream:
            completions = results(stream, wanted)
            with pytest.raises(ValueError, match="the limit with its completion is 303"):
                stream.submit(Request(LONG_PROMPT + (7,) * 3, 0))
        assert [(each.length, each.finished) for each in completions] == [(n, False) for n in (5, 1, 9, 3, 2)]
        rig.assert_logprobs(wanted, completions, sampling)

    def test_a_stream_keeps_to_seeds_and_stops_and_leaves_the_global_generators_alone(self, rig):
        sampling, states = Sampling(12, STOPS, temperature=2.0), (torch.get_rng_state(), random.getstate())
        wanted = [Request(PROMPTS[1], number << 40) for number in range(8)]  # their low halves are equal

        def draw():
            with rig.stream(sampling) as stream:
                return results(stream, wanted)

        first, again = draw(), draw()
        assert [each.ids for each in first] == [each.ids for each in again]
        assert len({each.ids for each in first}) > 4
        assert any(each.finished for each in first)
        assert all(each.finished == (each.ids[-1] in STOPS) and not set(each.ids[:-1]) & set(STOPS) for each in first)
        assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]

    def test_a_request_follows_its_grammar_beside_others_that_have_none(self, rig):
        grammar, sampling = word_grammar(), Sampling(12, STOPS, temperature=1.5)
        wanted = [Request(PROMPTS[n % 2], n, grammar=grammar if n % 3 else None) for n in range(9)]
        with rig.stream(sampling) as stream:
            if isinstance(stream, Batches):
                with pytest.raises(EngineError, match="cannot follow a grammar"):
                    stream.submit(wanted[1])
                return
            completions = results(stream, wanted)
        assert_follow_word_grammar(rig.model, sampling, zip(wanted, completions, strict=True), 2e-3)

    @pytest.mark.parametrize("filters", [{}, {"top_k": 4, "top_p": 0.6, "reports_filtered": True}], ids=["all", "kept"])
    def test_the_likeliest_tokens_are_reported(self, rig, filters):
        if not rig.backend.has_stream:
            pytest.skip("it cannot report them")
        sampling, prompts = Sampling(6, STOPS, temperature=0.8, top_logprobs=4, **filters), requests(PROMPTS)
        for prompt, completion in zip(prompts, rig.generate(prompts, sampling), strict=True):
            logits = naive_logits(rig.model, prompt.ids, completion.ids).detach()
            for row, (ids, logprobs) in zip(logits, completion.top, strict=True):
                expected = naive_distribution(row, prompt.ids, sampling).topk(4)
                assert np.exp(logprobs) == pytest.approx(expected.values.numpy(), abs=2e-3)
                assert ids[np.isfinite(logprobs)].tolist() == expected.indices[expected.values > 0].tolist()

    def test_a_short_request_does_not_wait_for_a_long_one(self, rig):
        with rig.stream(Sampling(max_tokens=2)) as stream:
            if isinstance(stream, Batches):
                pytest.skip("it has no stream of its own")
            long = stream.submit(Request(PROMPTS[0], 0, 480))
            assert stream.step()
            assert stream.submit(Request(PROMPTS[1], 1)).result().length == 2
            assert not long.done()

    def test_later_turns_come_from_a_callback_and_from_another_thread(self, rig):
        sampling, turns = Sampling(max_tokens=4), []

        def take_turn(ids):
            future = stream.submit(request := Request(ids, seed=len(turns)))
            turns.append((request, future))
            return future

        def episode():
            ids = PROMPTS[1]
            for _ in range(3):
                wait([future := take_turn(ids)], timeout=60)  # which, unlike `result`, does not step
                ids += (*future.result(0).ids, 9)

        with rig.stream(sampling) as stream, ThreadPoolExecutor(1) as pool:
            take_turn(LONG_PROMPT).add_done_callback(lambda first: take_turn((*LONG_PROMPT, *first.result().ids, 9)))
            playing = pool.submit(episode)
            while stream.step() or not playing.done():
                wait([playing], timeout=0.001)
            playing.result()
        assert len(turns) == 5
        rig.assert_logprobs([request for request, _ in turns], [future.result() for _, future in turns], sampling)

    def test_cancelled_requests_leave_no_work(self, rig):
        with rig.stream(Sampling(max_tokens=3)) as stream:
            cancelled = [stream.submit(Request(PROMPTS[0], 0, 480))]
            if not isinstance(stream, Batches):
                stream.step()  # so that one is running
            cancelled.append(stream.submit(Request(PROMPTS[0], 1, 480)))
            kept = stream.submit(Request(PROMPTS[1], 2))
            assert all(future.cancel() for future in cancelled)
            assert kept.result().length == 3
            assert not stream.step()

    def test_closing_a_stream_ends_its_requests_and_nothing_of_them_outlives_the_weights(self, rig):
        with rig.stream(sampling := Sampling(max_tokens=4)) as stream:
            stream.submit(Request(LONG_PROMPT, 0)).result()
            unfinished = stream.submit(Request(LONG_PROMPT, 1, 200))
            if not isinstance(stream, Batches):
                stream.step()
        with pytest.raises(EngineError, match="closed before"):
            unfinished.result(0)
        with pytest.raises(EngineError, match="has been closed"):
            stream.submit(Request(PROMPTS[0], 0))
        assert not stream.step()
        stream.close()

        for seed in (1, 0):
            rig.model.load_state_dict(engine_model(rig.model.config.tie_word_embeddings, seed).state_dict())
            with rig.stream(sampling) as stream:
                completions = results(stream, wanted := [Request(LONG_PROMPT, 2)])
            rig.assert_logprobs(wanted, completions, sampling)


class Conformance(StreamConformance):
    draws = 4000

    def test_order_duplicates_stops_lengths_and_logprobs(self, rig):
        prompts = requests([*PROMPTS, PROMPTS[0], LONG_PROMPT, PROMPTS[1]], repeats=4)
        sampling = Sampling(max_tokens=12, stop_ids=STOPS, temperature=0.9)
        completions = rig.generate(prompts, sampling)

        assert {completion.finished for completion in completions} == {False, True}
        for completion in completions:
            assert not set(completion.ids[:-1]) & set(STOPS)
            assert completion.finished == (completion.ids[-1] in STOPS)
            assert completion.finished or len(completion.ids) == 12
        rig.assert_logprobs(prompts, completions, sampling)

    def test_only_the_given_stop_ids_end_a_completion(self, rig):
        completions = rig.generate(requests(PROMPTS, 8), Sampling(max_tokens=12, temperature=2.0))
        assert any(rig.model.config.eos_token_id in completion.ids[:-1] for completion in completions)
        assert {(len(completion.ids), completion.finished) for completion in completions} == {(12, False)}

    def test_logprobs_under_cuts_and_a_penalty(self, rig):
        options = shaping_for(
            rig, {"temperature": 1.3, "top_k": 8, "top_p": 0.7, "min_p": 0.3, "repetition_penalty": 1.3}
        )
        options["min_p_first"] = rig.backend.name.startswith("vLLM")
        prompts, sampling = requests(PROMPTS, 2), Sampling(max_tokens=6, stop_ids=STOPS, **options)
        rig.assert_logprobs(prompts, rig.generate(prompts, sampling), sampling)

    @torch.no_grad()
    def test_greedy(self, rig):
        prompts = requests(PROMPTS, 2)
        for prompt, completion in zip(prompts, rig.generate(prompts, Sampling(6, greedy=True)), strict=True):
            assert list(completion.ids) == naive_logits(rig.model, prompt.ids, completion.ids).argmax(-1).tolist()

    @pytest.mark.parametrize("options", SHAPINGS, ids=str)
    @torch.no_grad()
    def test_sampled_frequencies_match_the_softmax(self, rig, options):
        sampling = Sampling(max_tokens=1, **shaping_for(rig, options))
        completions = rig.generate(requests(PROMPTS[:2], repeats=self.draws), sampling)
        tokens = torch.tensor([completion.ids[0] for completion in completions])

        for prompt, drawn in zip(PROMPTS[:2], tokens.split(self.draws), strict=True):
            expected = self.draws * naive_distribution(naive_logits(rig.model, prompt, (0,))[0], prompt, sampling)
            counts = drawn.bincount(minlength=VOCABULARY)
            assert not counts[expected == 0].any()
            assert ((counts - expected).abs() <= 4.5 * expected.sqrt() + 2).all()

    def test_seeds_fix_the_samples_and_leave_the_global_generator_alone(self, rig):
        state, sampling = torch.get_rng_state(), Sampling(max_tokens=10, temperature=2.0)
        first, again, other = (
            [completion.ids for completion in rig.generate(requests(PROMPTS, 2, seed), sampling)]
            for seed in (0, 0, 100)
        )
        assert first == again
        assert len({*first, *other}) == 2 * len(first)
        assert torch.equal(torch.get_rng_state(), state)

    def test_it_has_the_current_weights_and_no_older_prefix(self, rig):
        prompts, sampling = requests([LONG_PROMPT, PROMPTS[0]], 2), Sampling(max_tokens=4)
        rig.generate(prompts, sampling)
        for seed in (1, 0):
            rig.model.load_state_dict(engine_model(rig.model.config.tie_word_embeddings, seed).state_dict())
            rig.assert_logprobs(prompts, rig.generate(prompts, sampling), sampling)

    def test_the_model_is_left_as_it_was(self, rig):
        def state():
            modules = [(module.training, len(module._forward_hooks)) for module in rig.model.modules()]
            configs = rig.model.config.to_dict(), rig.model.generation_config.to_dict()
            return modules, configs, rig.model.dtype, rig.model.config._attn_implementation

        rig.model.train().model.layers[0].eval()
        before = state()
        with torch.autocast("cpu", torch.bfloat16):
            rig.generate(requests(PROMPTS[:1]), Sampling(max_tokens=2))
        assert state() == before
        rig.model.eval()
