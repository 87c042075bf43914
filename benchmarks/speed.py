"""Umbel beside TRL: each in a process of its own, one at a time, alternating. Only ratios from one run count."""

import argparse
import json
import os
import subprocess
import sys
from statistics import median

from benchmarks.workloads import WORKLOADS

# Without these, glibc returns large blocks to the system after each use, which slows TRL more than Umbel.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}


def run_worker(python: str, **options) -> dict:
    command = [python, "-m", "benchmarks.worker", json.dumps(options)]
    done = subprocess.run(command, env=os.environ | ALLOCATOR, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{options['library']} failed with status {done.returncode}:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def print_table(title: str, runs: dict[str, list[dict]]) -> None:
    first = runs["Umbel"][0]
    print(f"\n{title}: {first['precision']}, prompts of about {first['prompt_tokens']} tokens\n")
    print("| | Step (s) | Sampling (s) | Training (s) | Tokens sampled | Peak memory (GB) | Time over Umbel's |")
    print("|---|---|---|---|---|---|---|")
    ours = None
    for name, results in runs.items():
        steps = [step for result in results for step in result["steps"]]
        total = median(step["sampling"] + step["training"] for step in steps)
        sampling, training, tokens = (median(step[key] for step in steps) for key in ("sampling", "training", "tokens"))
        peak = max(result["peak_bytes"] for result in results) / 1e9
        ours = ours or total
        cells = [name, f"{total:.3g}", f"{sampling:.3g}", f"{training:.3g}", f"{tokens:.0f}", f"{peak:.1f}"]
        print(f"| {' | '.join(cells)} | {total / ours:.2f}× |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", nargs=2, action="append", default=[], metavar=("NAME", "PYTHON"), help="a TRL to run")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["few-shot"])
    parser.add_argument("--settings", nargs="+", choices=["fastest", "defaults"], default=["fastest"])
    parser.add_argument("--rounds", type=int, default=2, help="processes for each library")
    parser.add_argument("--steps", type=int, default=1, help="timed steps in each, after one to warm up")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--random-weights", action="store_true", help="read only the model's config and tokenizer")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()

    sides = [("Umbel", "umbel", sys.executable), *((name, "trl", python) for name, python in options.peer)]
    shared = {key: getattr(options, key) for key in ("steps", "model", "random_weights", "device")}
    for workload in options.workloads:
        for settings in options.settings:
            runs = {name: [] for name, _, _ in sides}
            for name, library, python in sides * options.rounds:
                print(f"Running {name} …", file=sys.stderr, flush=True)
                runs[name].append(run_worker(python, library=library, workload=workload, settings=settings, **shared))
            print_table(f"{workload}, {settings}", runs)


if __name__ == "__main__":
    main()
