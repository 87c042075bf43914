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
    drafting_steps: int = 0
    keys_read: int = 0
    prefilled: int = 0
    preemptions: int = 0
    captures: int = 0
    shapes: set = field(default_factory=set)


def run_schedule(budget, prompts=16, group=8, prompt_tokens=128, longest=8192, median=4500, costs=(), acceptance=()):
    """Sample a rollout whose lengths are log-normal, in bf16 on a GPU.

    With `costs`, the engine chooses its drafts, and `acceptance` has the chance of each once those before it are kept.
    """
    counts, draw, lengths = Counts(), random.Random(0), {}
    runner = SimpleNamespace(pages=0, slots=0, routes=None, mode=nullcontext)
    runner.grow = lambda pages, slots: vars(runner).update(pages=pages, slots=slots)

    def give(row, count):
        ends = [len(row.logprobs) + step >= lengths[row] for step in range(1, count + 1)]
        row.extend([STOP if end else draw.randrange(3, 150_000) for end in ends], [0.0] * count, (STOP,))

    def batch(shape, *_):
        steps = []

        def unload(rows):
            counts.steps += len(steps)
            counts.drafting_steps += len(steps) * bool(shape.drafts)
            kept, shared = [0] * (1 + shape.drafts), {row.context: row.start for row in rows}
            counts.keys_read += sum(shared.values()) * len(steps)
            for row in rows:
                count, left = 0, min(lengths[row] - len(row.logprobs), row.left)
                for _ in steps:
                    if count < left:
                        counts.keys_read += len(row.ids) + count - row.start
                        for depth, chance in enumerate([1, *acceptance][: len(kept)]):
                            if chance < 1 and draw.random() >= chance:
                                break
                            kept[depth], count = kept[depth] + 1, count + 1
                give(row, max(count, 1))
            steps.clear()
            return kept

        counts.captures += 1
        counts.shapes.add((shape, runner.pages))
        return SimpleNamespace(shape=shape, load=lambda *_: None, replay=lambda: steps.append(1), unload=unload)

    def prefill(prefills, *_):
        counts.prefilled += sum(len(each.ids) - each.start for each in prefills)
        for row in [row for each in prefills for row in each.rows]:
            give(row, 1)

    target = Target(torch.device("cuda"))
    stand_ins = {
        "Runner": lambda *_: runner,
        "Chooser": MagicMock(),
        "Drafter": MagicMock(),
        "vocabulary_size": lambda _: 0,
    }
    with patch.multiple(decoding, Batch=batch, run_prefills=prefill, **stand_ins):
        model = SimpleNamespace(device=target.device, config=SimpleNamespace(get_text_config=lambda: None))
        loop = decoding.Decoding(
            model,
            Sampling(longest),
            target,
            Kernels(object, drafts=None if costs else 0, costs=costs),
            Limits.of(budget, target, 2),
        )
        for _ in range(prompts):
            ids = [draw.randrange(3, 150_000) for _ in range(prompt_tokens)]
            for seed in range(group):
                loop.scheduler.waiting.append(row := Row(list(ids), seed, longest))
                lengths[row] = int(draw.lognormvariate(math.log(median), 0.6))
        while loop.scheduler.waiting or loop.scheduler.running:
            loop.advance()
    counts.preemptions = loop.scheduler.preemptions
    return counts
