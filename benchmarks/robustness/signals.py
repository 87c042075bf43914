"""Signals at seeded moments of tiny runs. Each run must end on the unbroken one's weights and log, bit for bit."""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from tests.support.victim import MOMENTS, SIGNALS, signals_survived


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=100, help="at least so many, over all trainers")
    options = parser.parse_args()
    torch.set_num_threads(1)  # a fork has no other threads
    with tempfile.TemporaryDirectory() as folder, os.fdopen(os.dup(1), "w") as results:
        os.dup2(2, 1)  # the runs' own logs
        counts = signals_survived(Path(folder), options.signals)
        kinds = [f"{number.name} in {when}" for number in SIGNALS for when in MOMENTS]
        print("| |", " | ".join(counts), "|\n|---|" + "---|" * len(counts), file=results)
        for kind in kinds:
            print(f"| {kind} |", " | ".join(str(count[kind]) for count in counts.values()), "|", file=results)
        print(
            f"\nAll runs ended as unbroken ones, through {sum(c.total() for c in counts.values())} signals.",
            file=results,
        )


if __name__ == "__main__":
    main()
