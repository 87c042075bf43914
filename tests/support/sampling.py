import torch

from tests.support.models import naive_logits
from umbel import Prompt
from umbel.generation import ContinuousBatching, PlainGenerate, Sampling, SharedPromptDecoder, WaveBudget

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
