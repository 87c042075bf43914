"""What each technique is worth: a workload with that one switched off."""

import sys
from contextlib import nullcontext
from unittest.mock import patch

from benchmarks.speed import job, job_parser, run_job, summary
from benchmarks.workloads import WORKLOADS
from umbel.modeling.probe import UnsupportedModelError


def failing(probe: str):
    return lambda: patch(probe, side_effect=UnsupportedModelError("it is switched off"))


def returning(function: str, result):
    return lambda: patch(function, lambda *_: result)


WITHOUT = {
    "nothing": nullcontext,
    "the shared-prompt layout": failing("umbel.scoring.scorer._prove_shared_layout"),
    "sharing the start of all prompts": returning("umbel.modeling.layout._common_start", ()),
    "skipping flat groups": returning("umbel.GRPOTrainer._drop_threshold", None),
    "the chunked head": failing("umbel.scoring.scorer.measure_logit_transform"),
    "tiled attention": returning("umbel.modeling.blocks._suits_tiles", False),
    "lean norms and gates": returning("umbel.modeling.lean._is_on_cpu", False),
    "the decoder": failing("umbel.generation.decoder._prove_decoding"),
    "prepacked weights in decoding": returning("umbel.generation.linear._gains", False),
    "reading the cache in place": returning("umbel.generation.own_tokens.OwnTokens._sums_rows", False),
}


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="sparse")
    parser.add_argument("--rounds", type=int, default=3, help="how often each is timed, in turns")
    options = parser.parse_args()

    rounds = {name: [] for name in WITHOUT}
    for name in [*WITHOUT] * options.rounds:
        result = run_job(sys.executable, job(options, "umbel", WORKLOADS[options.workload], without=name))
        rounds[name].append(summary([result]))

    print("| Switched off | Sampling (s) | Training (s) | Peak memory (GB) |\n|---|---|---|---|")
    for name, figures in rounds.items():
        sampling, training, peak = (min(each[key] for each in figures) for key in ("sampling", "training", "peak"))
        print(f"| {name.capitalize()} | {sampling:.1f} | {training:.1f} | {peak:.2f} |")


if __name__ == "__main__":
    main()
