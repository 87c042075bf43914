"""Time optimizer steps of Umbel and TRL on one GPU, each in its own process.

The models have random weights, so nothing is downloaded. TRL also runs with vLLM, if its environment has vLLM.
"""

import argparse
import os
import sys

import torch

from benchmarks.common.sides import OFFLINE, JobError, Side, add_side_options, sides_of, summary
from benchmarks.gpu.workloads import SHAPES, WORKLOADS
from benchmarks.speed.run import cells

SETTINGS = {
    "plain": "bf16 weights without checkpointing",
    "defaults": "fp32 weights, bf16 mixed precision and checkpointing",
    "lora": "LoRA over bf16 weights, with checkpointing",
}
COLUMNS = [
    *("Step (s)", "Sampling (s)", "Training (s)", "Tokens sampled", "Peak memory (GB)", "Time over Umbel's"),
    *("Start-up (s)", "First step (s)", "Fraction of the roofline"),
]


def row(name: str, result: dict, ours: float) -> str:
    figures = summary([result])
    further = f"{result['start_up']:.1f} | {result['first']:.1f} | {result['limit'] / figures['total']:.0%}"
    return f"| {name} | {cells(figures)} | {figures['total'] / ours:.2f}× | {further} |"


def print_table(sides: list[Side], job: dict) -> None:
    ours, *others = sides
    result = ours.run("benchmarks.gpu.worker", job | {"vllm": False})
    seconds = summary([result])["total"]
    print(f"\n{job['workload']}, {SETTINGS[job['settings']]}, shape {job['shape']}, on {result['device']}\n")
    print(f"| | {' | '.join(COLUMNS)} |", "|---" * (len(COLUMNS) + 1) + "|", row(ours.name, result, seconds), sep="\n")
    for side in others:
        samples_by_vllm = side.library == "trl" and WORKLOADS[job["workload"]].group > 1 and side.has("vllm")
        for vllm in (False, True) if samples_by_vllm else (False,):
            name = f"{side.name} with vLLM" if vllm else side.name
            try:
                print(row(name, side.run("benchmarks.gpu.worker", job | {"vllm": vllm}), seconds), flush=True)
            except (MemoryError, JobError) as error:
                print(error, file=sys.stderr)
                outcome = "out of memory" if isinstance(error, MemoryError) else "failed"
                print(f"| {name} | {outcome} {'| ' * len(COLUMNS)}", flush=True)
    print(f"\n{result['fast_paths']}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_side_options(parser)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["reasoning", "documents", "KTO"])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--shape", choices=SHAPES, default="1.7b")
    parser.add_argument("--steps", type=int, default=3, help="the number of timed steps, after two warm-up steps")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="'cpu' is a dry run in fp32")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("There is no CUDA device. For a dry run on the CPU, add: --device cpu --shape tiny --workloads toy")

    os.environ.update(OFFLINE)
    shared = {"shape": options.shape, "steps": options.steps, "device": options.device, "warm_up": 2, "gibibytes": None}
    with sides_of(options) as sides:
        for settings in options.settings:
            for workload in options.workloads:
                print_table(sides, shared | {"workload": workload, "settings": settings})


if __name__ == "__main__":
    main()
