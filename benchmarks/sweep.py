"""The speed-up over TRL against the prompts' length and the group's size. No two prompts share their examples."""

import sys
from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.speed import job, job_parser, run_jobs, summary
from benchmarks.workloads import Workload

GROUP_SIZES = (2, 4, 16)
# The longest is first, so that its warm-up step leaves the allocator ready for all.
PROMPTS = [*(Workload(examples=count, own_examples=True) for count in (4, 2, 0)), Workload(brief=True)]
PANELS = {"total": "The whole step", "training": "Training alone"}


def measure(options, python: str, library: str, shapes: list[Workload]) -> dict[Workload, dict]:
    jobs = [job(options, library, shape, warm_up=int(not place)) for place, shape in enumerate(shapes)]
    results = run_jobs(python, jobs)
    return {
        shape: summary([result]) | {"prompt": result["prompt_tokens"]}
        for shape, result in zip(shapes, results, strict=True)
    }


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("trl_python", help="the Python of an environment that has TRL")
    parser.add_argument("--group-sizes", type=int, nargs="+", default=GROUP_SIZES)
    parser.add_argument("--plot", type=Path, default=Path("docs/speedup.png"))
    options = parser.parse_args()

    shapes = [replace(prompt, group_size=size) for prompt in PROMPTS for size in options.group_sizes]
    ours = measure(options, sys.executable, "umbel", shapes)
    theirs = measure(options, options.trl_python, "trl", PROMPTS)  # it computes every row, whatever the groups are

    figure, panels = plt.subplots(1, len(PANELS), figsize=(9, 3.6), sharey=True, layout="constrained")
    for panel, (phase, title) in zip(panels, PANELS.items(), strict=True):
        for size in options.group_sizes:
            pairs = [(ours[replace(prompt, group_size=size)], theirs[prompt]) for prompt in reversed(PROMPTS)]
            points = [(peer["prompt"], peer[phase] / mine[phase]) for mine, peer in pairs]
            print(f"{title}, groups of {size}:", *(f"{ratio:.2f}× at {tokens} tokens;" for tokens, ratio in points))
            panel.plot(*zip(*points, strict=True), marker="o", label=f"groups of {size}")
        panel.axhline(1, color="grey", linestyle="--", label="no gain")
        panel.set(title=title, xlabel="Prompt tokens", xlim=0)
    panels[0].set(ylabel="TRL's time over Umbel's", ylim=0)
    panels[0].legend()
    figure.savefig(options.plot, dpi=100)


if __name__ == "__main__":
    main()
