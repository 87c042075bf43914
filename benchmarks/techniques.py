"""What each technique is worth: a workload with that one switched off."""

import sys
from contextlib import nullcontext
from unittest.mock import patch

from benchmarks.speed import job, job_parser, run_jobs, summary
from benchmarks.workloads import WORKLOADS
from umbel.modeling.probe import UnsupportedModelError


def failing(probe: str):
    return lambda: patch(probe, side_effect=UnsupportedModelError("it is switched off"))


WITHOUT = {
    "nothing": nullcontext,
    "the shared-prompt layout": failing("umbel.scoring.scorer._prove_shared_layout"),
    "sharing the start of all prompts": lambda: patch("umbel.modeling.layout._common_start", return_value=()),
    "the chunked head": failing("umbel.scoring.scorer.measure_logit_transform"),
    "the decoder": failing("umbel.generation.decoder._prove_decoding"),
    "prepacked weights in decoding": lambda: patch("umbel.generation.linear._gains", return_value=False),
    "skipping flat groups": lambda: patch("umbel.GRPOTrainer._drop_threshold", return_value=None),
}


def main() -> None:
    options = job_parser(__doc__).parse_args()
    jobs = [job(options, "umbel", WORKLOADS["sparse"], without=name) for name in WITHOUT]
    print("| Switched off | Step (s) | Sampling (s) | Training (s) |\n|---|---|---|---|")
    for name, result in zip(WITHOUT, run_jobs(sys.executable, jobs), strict=True):
        print(
            f"| {name.capitalize()} |",
            *(f"{summary([result])[key]:.3g} |" for key in ("total", "sampling", "training")),
        )


if __name__ == "__main__":
    main()
