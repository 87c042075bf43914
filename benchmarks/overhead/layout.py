"""Measure the host's time to plan and lay out one pack of up to a million tokens.

The tensors are on the meta device, so the times leave out the work that a GPU would do.
"""

import time

import numpy as np
import torch

from umbel import Sequence
from umbel.kernels.attention import Sight
from umbel.kernels.tree_flex import FlexAttention
from umbel.modeling.layout import TreeLayout, predicting_places
from umbel.scoring import Packer

SIZES = 10_000, 100_000, 1_000_000
# For a pack of this many tokens: the number of prompts, the completions of each, and the lengths of both.
SHAPES = {
    "One sample": lambda tokens: (1, 1, tokens // 2, tokens // 2),
    "One prompt with 8 long completions": lambda tokens: (1, 8, tokens // 5, tokens // 10),
    "Groups of 8, of 1,000 tokens each": lambda tokens: (tokens // 1000, 8, 200, 100),
    "Separate rows of 100 tokens": lambda tokens: (tokens // 100, 1, 50, 50),
}


def seconds(tokens: int, prompts: int, group: int, prompt: int, completion: int) -> float:
    draw = np.random.default_rng(0).integers
    starts = [draw(1, 100_000, prompt, np.int32) for _ in range(prompts)]
    sequences = [Sequence(start, draw(1, 100_000, completion, np.int32)) for start in starts for _ in range(group)]
    began = time.process_time()
    assert len(Packer(shares_prompts=True).cut([[each] for each in sequences], tokens)) == 1
    layout = TreeLayout(sequences, torch.device("meta"), FlexAttention, sights=[Sight(), Sight(window=4096)])
    layout.inputs(), predicting_places(sequences, layout.places)
    return time.process_time() - began


def main() -> None:
    print("| Pack |", " | ".join(f"{size:,} tokens (ms)" for size in SIZES), "|\n" + "|---" * (1 + len(SIZES)) + "|")
    for name, shape in SHAPES.items():
        times = (min(seconds(size, *shape(size)) for _ in range(3)) for size in SIZES)
        print(f"| {name} |", " | ".join(f"{1000 * each:.0f}" for each in times), "|", flush=True)


if __name__ == "__main__":
    main()
