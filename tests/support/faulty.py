"""An outside engine with faults, for the trainer's side of it."""

import copy
import random
from dataclasses import replace

import torch

from tests.support.conformance import naive_sampler_logprobs
from tests.support.sampling import make_backend
from umbel.generation import GenerationBackend


class Faulty(GenerationBackend):
    """Reports renormalised log-probabilities that are off by up to `noise`. If `is_deaf`, it ignores new weights."""

    name, renormalizes = "The engine", True

    def __init__(self, model, noise=0.0, is_deaf=False):
        self.model, self.noise = copy.deepcopy(model) if is_deaf else model, noise
        self.inner = make_backend("generate", self.model)

    def sync(self):
        return [self]

    @torch.no_grad()
    def generate(self, prompts, sampling):
        def reported(prompt, completion):
            draw, exact = (
                random.Random(prompt.seed),
                naive_sampler_logprobs(self.model, prompt.ids, completion.ids, sampling),
            )
            return replace(completion, logprobs=[value + draw.uniform(-self.noise, self.noise) for value in exact])

        return list(map(reported, prompts, self.inner.generate(prompts, sampling)))
