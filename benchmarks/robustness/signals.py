"""Send signals to tiny training runs at seeded moments, and resume the runs.

Each run must end with exactly the same weights and logs as an uninterrupted run.
"""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from tests.support.victim import MOMENTS, SIGNALS, signals_survived


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--signals", type=int, default=100, help="the minimum number of signals, over all trainers")
    options = parser.parse_args()
    torch.set_num_threads(1)  # a forked process does not inherit other threads
    with tempfile.TemporaryDirectory() as folder, os.fdopen(os.dup(1), "w") as results:
        os.dup2(2, 1)  # send the runs' own output to stderr
        counts = signals_survived(Path(folder), options.signals)
        kinds = [f"{number.name} in {when}" for number in SIGNALS for when in MOMENTS]
        print("| |", " | ".join(counts), "|\n|---|" + "---|" * len(counts), file=results)
        for kind in kinds:
            print(f"| {kind} |", " | ".join(str(count[kind]) for count in counts.values()), "|", file=results)
        print(
            f"\nAll runs matched uninterrupted ones, after {sum(c.total() for c in counts.values())} signals.",
            file=results,
        )


if __name__ == "__main__":
    main()
