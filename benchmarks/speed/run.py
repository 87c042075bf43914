"""Time optimizer steps of Umbel and TRL, by default on a CPU. Neither library uses vLLM.

The libraries take turns, each in its own process. Compare times only within one run of this script.
"""

import argparse
import os
import subprocess
import sys
from contextlib import nullcontext, suppress
from dataclasses import asdict, replace
from functools import cache
from statistics import median

from benchmarks.common.sides import ROOT, Side, add_side_options, sides_of, summary
from benchmarks.speed.workloads import WORKLOADS, Workload


def job_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=1, help="the timed steps in each process, after a warm-up step")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--vision-model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--gsm8k", help="a JSONL file of questions and answers for KTO, in place of generated ones")
    parser.add_argument("--tool-seconds", type=float, default=2.0, help="the maximum duration of a tool call")
    parser.add_argument("--random-weights", action="store_true", help="read only each model's config and tokenizer")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    return parser


@cache
def taught_model(name: str, random_weights: bool) -> str:
    """Return the path of the model for the agent workloads.

    It is trained in a subprocess, so that this process holds no memory while the libraries are timed.
    """
    command = [sys.executable, "-m", "benchmarks.speed.agent_model", name, *["--random-weights"] * random_weights]
    return subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1]


def run_job(side: Side, options: argparse.Namespace, workload: Workload, **more) -> dict:
    shared = {key: getattr(options, key) for key in ("steps", "model", "teacher", "random_weights", "device")}
    shared["model"] = options.vision_model if workload.images else options.model
    if workload.tools:
        model = taught_model(options.model, options.random_weights)
        shared |= {"model": model, "random_weights": False, "tool_seconds": options.tool_seconds}
    shared["gsm8k"] = options.gsm8k and os.path.abspath(options.gsm8k)
    return side.run(
        "benchmarks.speed.worker",
        shared | {"workload": asdict(workload), "settings": "fastest", "without": None} | more,
    )


def cells(figures: dict) -> str:
    seconds = (f"{figures[key]:.3g}" for key in ("total", "sampling", "training"))
    return " | ".join([*seconds, f"{figures['tokens']:.0f}", f"{figures['peak']:.2f}"])


def print_table(title: str, runs: dict[str, list[dict]], workload: Workload) -> None:
    first, ours = runs["Umbel"][0], summary(runs["Umbel"])["total"]
    limit = median(seconds for result in runs["Umbel"] for seconds in result["product_seconds"])
    print(f"\n{title}: {first['precision']}, prompts of about {first['prompt_tokens']} tokens.", end=" ")
    print(f"Matrix products alone would take {limit:.3g} s, {limit / ours:.0%} of Umbel's step.\n")
    tokens = "Tokens in the rows" if workload.is_supervised else "Tokens sampled"
    print(f"| | Step (s) | Sampling (s) | Training (s) | {tokens} | Peak memory (GB) | Time over Umbel's |")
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
    if workload.is_supervised and len({summary(results)["tokens"] for results in runs.values() if results}) > 1:
        print("Not every run had the same tokens, so compare these times with care.", flush=True)
    if first["work"]:
        print_agent_work(runs)


def print_agent_work(runs: dict[str, list[dict]]) -> None:
    work = {name: [result["work"] for result in results] for name, results in runs.items() if results}
    for name, (steps, *_) in work.items():
        print(f"{name}'s first timed step:", "; ".join(f"{what} {count:g}" for what, count in steps[0].items()))
    if any(steps != work["Umbel"][0] for rounds in work.values() for steps in rounds):
        print("Not every run did the same work, so these times cannot be compared.")
    counts = runs["Umbel"][0]["prefills"][0]
    print(f"Umbel prefilled {counts['prefilled']} tokens, where {counts['needed']} were needed.", end=" ")
    print(f"Without a prefix cache, it would have prefilled {counts['read']}.", flush=True)


def can_run(side: Side, workload: Workload) -> bool:
    if workload.method == "MiniLLM" and side.library == "trl":
        return side.has("trl.experimental.minillm")
    return not workload.tools or side.takes_tools()


def compare(options: argparse.Namespace, sides: list[Side]) -> None:
    measured = {}
    for name, settings in [
        *((each, "fastest") for each in options.workloads),
        *((each, "defaults") for each in options.defaults),
    ]:
        workload = WORKLOADS[name]
        jobs = {side.name: (side, workload) for side in sides if can_run(side, workload)}
        if workload.also_unpadded:
            peers = [side for side, _ in jobs.values() if side.library == "trl"]
            jobs |= {f"{side.name}, batches of 1": (side, replace(workload, batch_size=1)) for side in peers}
        # TRL does the same work whatever the rewards are, so one measurement of it serves 'few-shot' and 'sparse'.
        kind = replace(workload, flat_share=0), settings
        runs = {label: [] for label in jobs} | measured.get(kind, {})
        for label in [label for label in jobs if not runs[label]] * options.rounds:
            print(f"Running {label} …", file=sys.stderr, flush=True)
            side, shape = jobs[label]
            with suppress(MemoryError) if side.library == "trl" else nullcontext():  # the table reports it
                runs[label].append(run_job(side, options, shape, settings=settings))
        measured[kind] = {label: runs[label] for label, (side, _) in jobs.items() if side.library == "trl"}
        print_table(f"{name}, {settings}", runs, workload)


def main() -> None:
    parser = job_parser(__doc__)
    add_side_options(parser)
    parser.add_argument(
        "--workloads",
        nargs="*",
        choices=WORKLOADS,
        default=list(WORKLOADS),
        help="the workloads to run without gradient checkpointing, and with bf16 weights if bf16 is native",
    )
    parser.add_argument(
        "--defaults",
        nargs="*",
        choices=WORKLOADS,
        default=["few-shot"],
        help="the workloads to run with each library's default settings",
    )
    parser.add_argument("--rounds", type=int, default=1, help="the number of processes for each library")
    options = parser.parse_args()
    with sides_of(options) as sides:
        compare(options, sides)


if __name__ == "__main__":
    main()
