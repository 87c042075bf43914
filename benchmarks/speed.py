"""Umbel beside TRL: each in a process of its own, one at a time, alternating. Only ratios from one run count."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from statistics import median

from benchmarks.workloads import WORKLOADS, Workload

# Without these, glibc returns large blocks to the system after each use, which slows TRL more than Umbel.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
HAS_MINILLM = "from importlib.util import find_spec; exit(not find_spec('trl.experimental.minillm'))"
OUT_OF_MEMORY = re.compile("MemoryError|can't allocate memory")


def job_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=1, help="timed steps in each process, after one to warm up")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--gsm8k", help="a JSONL file of questions and answers for KTO, in place of generated ones")
    parser.add_argument("--random-weights", action="store_true", help="read only each model's config and tokenizer")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return parser


def job(options: argparse.Namespace, library: str, workload: Workload, **more) -> dict:
    shared = {key: getattr(options, key) for key in ("steps", "model", "teacher", "gsm8k", "random_weights", "device")}
    return shared | {"library": library, "workload": asdict(workload), "settings": "fastest", "without": None} | more


def run_job(python: str, job: dict) -> dict:
    command = [python, "-m", "benchmarks.worker", json.dumps(job)]
    done = subprocess.run(command, env=os.environ | ALLOCATOR, capture_output=True, text=True, check=False)
    if done.returncode == -signal.SIGKILL or (done.returncode and OUT_OF_MEMORY.search(done.stderr)):
        raise MemoryError(f"{job['library']} ran out of memory:\n{done.stderr[-500:]}")
    if done.returncode:
        sys.exit(f"{job['library']} failed with status {done.returncode}:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.rpartition("\nRESULT ")[2].splitlines()[0])


def summary(results: list[dict]) -> dict:
    steps = [step | {"total": step["sampling"] + step["training"]} for result in results for step in result["steps"]]
    medians = {key: median(step[key] for step in steps) for key in steps[0]}
    return medians | {"peak": max(result["peak_bytes"] for result in results) / 1e9}


def cells(figures: dict) -> str:
    seconds = (f"{figures[key]:.3g}" for key in ("total", "sampling", "training"))
    return " | ".join([*seconds, f"{figures['tokens']:.0f}", f"{figures['peak']:.2f}"])


def print_table(title: str, runs: dict[str, list[dict]]) -> None:
    first, ours = runs["Umbel"][0], summary(runs["Umbel"])["total"]
    limit = median(seconds for result in runs["Umbel"] for seconds in result["product_seconds"])
    print(f"\n{title}: {first['precision']}, prompts of about {first['prompt_tokens']} tokens.", end=" ")
    print(f"Matrix products alone would take {limit:.3g} s, {limit / ours:.0%} of Umbel's step.\n")
    print("| | Step (s) | Sampling (s) | Training (s) | Tokens sampled | Peak memory (GB) | Time over Umbel's |")
    print("|---|---|---|---|---|---|---|")
    for name, results in runs.items():
        if results:
            print(f"| {name} | {cells(figures := summary(results))} | {figures['total'] / ours:.2f}× |")
        else:
            print(f"| {name} | out of memory | | | | | |")
    print()
    for name, results in runs.items():
        totals = (step["sampling"] + step["training"] for result in results for step in result["steps"])
        print(f"{name}'s steps (s):", ", ".join(f"{total:.3g}" for total in totals), flush=True)
    if parts := [step for result in runs["Umbel"] for step in result["parts"] or ()]:
        seconds = (f"{part} {median(step[part] for step in parts):.1f}" for part in parts[0])
        print("Within Umbel's step (s):", "; ".join(seconds), flush=True)


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("--peer", nargs=2, action="append", default=[], metavar=("NAME", "PYTHON"), help="a TRL to run")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS), help="at their fastest")
    parser.add_argument("--defaults", nargs="*", choices=WORKLOADS, default=["few-shot"], help="with default settings")
    parser.add_argument("--rounds", type=int, default=1, help="processes for each library")
    options, measured = parser.parse_args(), {}

    for name, settings in [
        *((each, "fastest") for each in options.workloads),
        *((each, "defaults") for each in options.defaults),
    ]:
        peers = [
            peer for peer in options.peer if name != "MiniLLM" or not subprocess.call([peer[1], "-c", HAS_MINILLM])
        ]
        sides = [("Umbel", "umbel", sys.executable), *((side, "trl", python) for side, python in peers)]
        # TRL does the same work whatever the rewards are, so one measurement of it serves 'few-shot' and 'sparse'.
        runs = {"Umbel": []} | measured.get((replace(WORKLOADS[name], flat_share=0), settings), {})
        sides = [side for side in sides if not runs.setdefault(side[0], [])]
        for side, library, python in sides * options.rounds:
            print(f"Running {side} …", file=sys.stderr, flush=True)
            with suppress(MemoryError) if library == "trl" else nullcontext():  # its table says so
                runs[side].append(run_job(python, job(options, library, WORKLOADS[name], settings=settings)))
        measured[replace(WORKLOADS[name], flat_share=0), settings] = {side: runs[side] for side, _ in peers}
        print_table(f"{name}, {settings}", runs)


if __name__ == "__main__":
    main()
