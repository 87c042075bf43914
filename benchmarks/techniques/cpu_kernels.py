"""Measure the time and memory that each of Umbel's CPU kernels saves.

The variants take turns in one process, so that drift in the machine's speed affects them equally.
"""

import argparse
import random
import time
from collections import defaultdict
from contextlib import nullcontext
from statistics import median
from unittest.mock import patch

import torch
from transformers import AutoModelForCausalLM

from umbel import Prompt
from umbel.generation import Sampling, SharedPromptDecoder, WaveBudget
from umbel.losses.head import score_head
from umbel.scoring import Scorer
from umbel.types import Sequence

# For each kernel, the phase that uses it and the predicate that enables it.
KERNELS = {
    "Lean layers": ("training", "umbel.modeling.lean._is_on_cpu"),
    "Prepacked weights": ("decoding", "umbel.generation.linear._gains"),
}


def phases(model) -> dict:
    """Return a function for each phase, which runs it and returns the bytes saved for the backward pass."""
    draw, weights = random.Random(0), {each.data_ptr() for each in model.parameters()}
    scorer, decoder = Scorer(model), SharedPromptDecoder(model, WaveBudget.for_model(model))

    def ids(count: int) -> tuple[int, ...]:
        return tuple(draw.choices(range(100, 40_000), k=count))

    prompts = [ids(75) for _ in range(4)]
    pairs = [Sequence(prompts[0], ids(length)) for length in (256, 120, 90, 200, 256, 60)]

    def training() -> int:
        kept = {}

        def keep(tensor: torch.Tensor) -> torch.Tensor:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with scorer.active(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            scorer.run(pairs, lambda head, targets, _: score_head(head, targets, entropy=True)[:2])[0].sum().backward()
        return sum(size for address, size in kept.items() if address not in weights)

    def decoding() -> int:
        decoder.generate([Prompt(prompts[seed // 8], seed=seed) for seed in range(32)], Sampling(max_tokens=24))
        return 0

    return {"training": training, "decoding": decoding}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    work = phases(AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32))

    seconds, kept = defaultdict(list), {}
    for name, (phase, switch) in [*((each, (each, None)) for each in work), *KERNELS.items()] * options.rounds:
        with patch(switch, lambda *_: False) if switch else nullcontext():
            began = time.perf_counter()
            kept[name] = work[phase]()
            seconds[name].append(time.perf_counter() - began)

    print(
        "| Kernel | Phase | Seconds with it | Without | GB kept for the backward pass | Without |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for name, (phase, _) in KERNELS.items():
        times = (f"{median(seconds[each]):.1f}" for each in (phase, name))
        sizes = (f"{kept[each] / 1e9:.2f}" if kept[each] else "" for each in (phase, name))
        print(f"| {' | '.join([name, phase, *times, *sizes])} |")


if __name__ == "__main__":
    main()
