"""The engine's real scheduler, limits and shapes at real sizes, with no model. Its counts are exact."""

import math
import random
from contextlib import nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch

from umbel.generation import Sampling
from umbel.generation.engine import decoding
from umbel.generation.engine.limits import Limits
from umbel.generation.engine.rows import Row
from umbel.generation.engine.runner import Kernels
from umbel.modeling.target import Target

STOP = 1


@dataclass
class Counts:
    """`shapes` has each batch's shape with the size of the cache at that time."""

    steps: int = 0
    prefilled: int = 0
    preemptions: int = 0
    captures: int = 0
    shapes: set = field(default_factory=set)


def run_schedule(budget, prompts=16, group=8, prompt_tokens=128, longest=8192, median=4500):
    """Sample a rollout whose lengths are log-normal, in bf16 on a GPU."""
    counts, draw, lengths = Counts(), random.Random(0), {}
    runner = SimpleNamespace(pages=0, slots=0, mode=nullcontext)
    runner.grow = lambda pages, slots: vars(runner).update(pages=pages, slots=slots)

    def give(rows, steps):
        for row in rows:
            ends = [len(row.logprobs) + step >= lengths[row] for step in range(1, steps + 1)]
            row.extend([STOP if end else draw.randrange(3, 150_000) for end in ends], [0.0] * steps, (STOP,))

    def batch(shape, *_):
        def unload(rows, steps):
            counts.steps += steps
            give(rows, steps)

        counts.captures += 1
        counts.shapes.add((shape, runner.pages))
        return SimpleNamespace(shape=shape, load=lambda *_: None, replay=lambda: None, unload=unload)

    def prefill(prefills, *_):
        counts.prefilled += sum(len(each.ids) - each.start for each in prefills)
        give([row for each in prefills for row in each.rows], 1)

    target = Target(torch.device("cuda"))
    stand_ins = {"Runner": lambda *_: runner, "Chooser": MagicMock(), "vocabulary_size": lambda _: 0}
    with patch.multiple(decoding, Batch=batch, run_prefills=prefill, **stand_ins):
        model = SimpleNamespace(device=target.device, config=SimpleNamespace(get_text_config=lambda: None))
        loop = decoding.Decoding(model, Sampling(longest), target, Kernels(object), Limits.of(budget, target, 2))
        for _ in range(prompts):
            ids = [draw.randrange(3, 150_000) for _ in range(prompt_tokens)]
            for seed in range(group):
                loop.scheduler.waiting.append(row := Row(list(ids), seed, longest))
                lengths[row] = int(draw.lognormvariate(math.log(median), 0.6))
        while loop.scheduler.waiting or loop.scheduler.running:
            loop.advance()
    counts.preemptions = loop.scheduler.preemptions
    return counts
