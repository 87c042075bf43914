"""Measure the effect of each of Umbel's optimizations, by timing a workload with that optimization turned off."""

from contextlib import nullcontext
from unittest.mock import patch

from benchmarks.common.sides import Side, summary
from benchmarks.speed.run import job_parser, run_job
from benchmarks.speed.workloads import WORKLOADS
from umbel.modeling.probe import UnsupportedModelError


def failing(probe: str):
    return lambda: patch(probe, side_effect=UnsupportedModelError("it is switched off"))


def returning(function: str, result):
    return lambda: patch(function, lambda *_: result)


WITHOUT = {
    "nothing": nullcontext,
    "the prefix tree": failing("umbel.scoring.paths.check_tree_layout"),
    "skipping zero-variance groups": returning("umbel.GRPOTrainer._drop_threshold", None),
    "the chunked head": failing("umbel.scoring.paths.measure_logit_transform"),
    "the decoding engine": failing("umbel.generation.engine.checks.require_separate_branches"),
}


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="sparse")
    parser.add_argument("--rounds", type=int, default=3, help="the number of times that each variant is timed")
    options = parser.parse_args()

    rounds = {name: [] for name in WITHOUT}
    for name in [*WITHOUT] * options.rounds:
        result = run_job(Side(), options, WORKLOADS[options.workload], without=name)
        rounds[name].append(summary([result]))

    print("| Switched off | Sampling (s) | Training (s) | Peak memory (GB) |\n|---|---|---|---|")
    for name, figures in rounds.items():
        sampling, training, peak = (min(each[key] for each in figures) for key in ("sampling", "training", "peak"))
        print(f"| {name.capitalize()} | {sampling:.1f} | {training:.1f} | {peak:.2f} |")


if __name__ == "__main__":
    main()
