import random
from contextlib import contextmanager

import torch

from tests.support.models import EOS, TOKENS, VOCABULARY, allowed_ids, naive_logits, naive_scores, tiny_tokenizer
from umbel import Prompt
from umbel.generation import ContinuousBatching, PlainGenerate, Request, Sampling, SharedPromptDecoder, WaveBudget
from umbel.generation.grammar import Grammar, grammar_vocabulary

WORDS = [start + end for start in ("x", "xy", "pqrstuvw") for end in ("z", "zz:", "hij")]
PROMPTS = [(7, 2, 8), (9, 10, 11, 12, 13, 14, 15, 16, 17), (20,), (7, 2, 8, 21, 22)]


def make_backend(kind, model, gibibytes=None):
    kinds = {"decoder": SharedPromptDecoder, "generate": PlainGenerate, "continuous": ContinuousBatching}
    return kinds[kind](model, WaveBudget.for_model(model, gibibytes))


def requests(prompts, repeats=1, first_seed=0):
    repeated = [ids for ids in prompts for _ in range(repeats)]
    return [Prompt(ids, seed=seed) for seed, ids in enumerate(repeated, first_seed)]


@torch.no_grad()
def assert_greedy_matches(kind, model, max_tokens):
    sampling = Sampling(max_tokens, stop_ids=(5, 6), greedy=True)
    prompts = requests(PROMPTS, 2)
    for prompt, completion in zip(prompts, make_backend(kind, model).generate(prompts, sampling), strict=True):
        assert completion.ids == tuple(naive_logits(model, prompt.ids, completion.ids).argmax(-1).tolist())
        assert completion.ids[-1] in (5, 6) or len(completion.ids) == max_tokens


def naive_distribution(logits, history, sampling):
    seen = torch.isin(torch.arange(VOCABULARY), torch.tensor(history))
    penalty = sampling.repetition_penalty
    logits = torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
    chances = (logits / sampling.temperature).softmax(-1)
    likelier, above_min_p = chances > chances[:, None], chances >= sampling.min_p * chances.max()
    chances = chances * above_min_p if sampling.min_p_first else chances
    chances = chances * (likelier.sum(-1) < (sampling.top_k or VOCABULARY))
    chances = chances * ((likelier * chances).sum(-1) <= sampling.top_p * chances.sum() + 1e-6)
    chances = chances * above_min_p
    return chances / chances.sum()


@contextmanager
def engine_passes(model):
    """The tokens in each of an engine's prefills and steps. Open it before the engine's first step."""
    sizes = {"prefill": [], "step": []}

    def record(_module, _args, keywords):
        if "logits_to_keep" in keywords:
            sizes["prefill" if torch.is_tensor(keywords["logits_to_keep"]) else "step"].append(
                keywords["input_ids"].numel()
            )

    with model.register_forward_pre_hook(record, with_kwargs=True):
        yield sizes


@torch.no_grad()
def assert_drawn_as_alone(model, sampling, pairs):
    """Each completion is what its request's seed gives, by the model's own forward and the inverse of the CDF."""
    for request, completion in pairs:
        limit = request.max_tokens or sampling.max_tokens
        assert not set(completion.ids[:-1]) & set(sampling.stop_ids)
        assert completion.finished == (completion.ids[-1] in sampling.stop_ids)
        assert len(completion.ids) == limit or (completion.finished and len(completion.ids) < limit)

        uniform = 1 - torch.rand(limit, generator=torch.Generator().manual_seed(request.seed))
        logits = naive_logits(model, request.ids, completion.ids).cpu()
        logprobs = (logits / sampling.temperature).log_softmax(-1)[range(len(logits)), completion.ids]
        torch.testing.assert_close(torch.tensor(completion.logprobs), logprobs, rtol=0, atol=2e-4)
        for place, token in enumerate(completion.ids):
            chances = naive_distribution(logits[place], (*request.ids, *completion.ids[:place]), sampling)
            assert chances[token] and chances[:token].sum() - 1e-4 < uniform[place] < chances[: token + 1].sum() + 1e-4


def word_grammar():
    """One of `WORDS`, and then the end."""
    return Grammar(f"start: /{'|'.join(WORDS)}/ <[{EOS}]>", grammar_vocabulary(tiny_tokenizer(for_grammars=True)))


@torch.no_grad()
def assert_follow_word_grammar(model, sampling, pairs, tolerance=2e-4):
    spelt, words = [[*map(TOKENS.index, word), EOS] for word in WORDS], set()
    for request, completion in pairs:
        ids, allowed = list(completion.ids), [None] * completion.length
        if request.grammar:
            assert ids in spelt
            allowed = [{word[n] for word in spelt if word[:n] == ids[:n]} for n in range(len(ids))]
            words.add(completion.ids)
        assert allowed_ids(completion) == allowed
        expected, _ = naive_scores(model, request.ids, ids, sampling.temperature, allowed)
        torch.testing.assert_close(torch.tensor(completion.logprobs), expected.cpu(), rtol=0, atol=tolerance)
    assert len(words) > 1


def varied_requests(count, group, longest, seed=0):
    draw = random.Random(seed)
    start = draw.choices(range(3, VOCABULARY), k=21)
    prompts = [start + draw.choices(range(3, VOCABULARY), k=draw.randint(1, 60)) for _ in range(0, count, group)]
    return [Request(prompts[number // group], number, draw.randint(1, longest)) for number in range(count)]


def run_engine(engine, wanted):
    futures = [engine.submit(request) for request in wanted]
    return [(request, future.result()) for request, future in zip(wanted, futures, strict=True)]
