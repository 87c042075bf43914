"""The speed-up over TRL against the prompts' length and the group's size. No two prompts share their examples."""

import sys
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.speed import job, job_parser, run_jobs, summary
from benchmarks.workloads import Workload

GROUP_SIZES, EXAMPLES, NEW_TOKENS = (2, 8), (0, 2), 16


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("trl_python", help="the Python of an environment that has TRL")
    parser.add_argument("--group-sizes", type=int, nargs="+", default=GROUP_SIZES)
    parser.add_argument("--examples", type=int, nargs="+", default=EXAMPLES, help="worked problems in a prompt")
    parser.add_argument("--plot", type=Path, default=Path("docs/speedup.png"))
    options = parser.parse_args()

    shapes = [
        Workload(examples=examples, max_new_tokens=NEW_TOKENS, group_size=size, own_examples=True)
        for size in options.group_sizes
        for examples in options.examples
    ]
    # Only each process's first job warms up.
    ours, theirs = (
        run_jobs(python, [job(options, library, shape, warm_up=int(not place)) for place, shape in enumerate(shapes)])
        for library, python in (("umbel", sys.executable), ("trl", options.trl_python))
    )
    figure, panel = plt.subplots(figsize=(6, 3.5), layout="constrained")
    for size in options.group_sizes:
        points = [
            (mine["prompt_tokens"], summary([peer])["total"] / summary([mine])["total"])
            for shape, mine, peer in zip(shapes, ours, theirs, strict=True)
            if shape.group_size == size
        ]
        print(f"Groups of {size}:", *(f"{ratio:.2f}× at {tokens} tokens;" for tokens, ratio in points))
        panel.plot(*zip(*points, strict=True), marker="o", label=f"groups of {size}")
    panel.axhline(1, color="grey", linestyle="--", label="no gain")
    panel.set(xlabel="Prompt tokens", ylabel="TRL's time over Umbel's", xlim=0, ylim=0)
    panel.legend()
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
