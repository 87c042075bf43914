"""What every generation back end must do. A test class inherits this and provides a `rig` fixture."""

from dataclasses import dataclass

import pytest
import torch

from tests.support.models import VOCABULARY, naive_logits, tiny_model
from tests.support.sampling import PROMPTS, naive_distribution, requests
from umbel.generation import GenerationBackend, Sampling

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


class Conformance:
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
