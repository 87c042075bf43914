"""Plot Umbel's speedup over TRL against prompt length and group size. No two prompts share their examples."""

from dataclasses import replace
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.common.sides import Side, summary
from benchmarks.speed.run import cells, job_parser, run_job
from benchmarks.speed.workloads import Workload

GROUP_SIZES = (2, 4, 16)
PROMPTS = [Workload(brief=True), *(Workload(examples=count, own_examples=True) for count in (0, 2, 4))]
PANELS = {"total": "The whole step", "training": "Training alone"}


def measure(options, side: Side, workload: Workload) -> dict:
    result = run_job(side, options, workload)
    figures = summary([result]) | {"prompt": result["prompt_tokens"]}
    print(f"| {side.name} | {figures['prompt']} | {workload.group_size} | {cells(figures)} |", flush=True)
    return figures


def main() -> None:
    parser = job_parser(__doc__)
    parser.add_argument("trl_python", help="the Python of an environment that has TRL")
    parser.add_argument("--group-sizes", type=int, nargs="+", default=GROUP_SIZES)
    parser.add_argument("--plot", type=Path, default=Path("speedup.png"))
    options = parser.parse_args()

    print("| | Prompt tokens | Group | Step (s) | Sampling (s) | Training (s) | Tokens sampled | Peak memory (GB) |")
    print("|---" * 8 + "|")
    ours, theirs = {}, {}
    for prompt in PROMPTS:
        theirs[prompt] = measure(options, Side("TRL", "trl", options.trl_python), prompt)  # for all group sizes
        for size in options.group_sizes:
            ours[prompt, size] = measure(options, Side(), replace(prompt, group_size=size))

    figure, panels = plt.subplots(1, len(PANELS), figsize=(9, 3.6), sharey=True, layout="constrained")
    for panel, (phase, title) in zip(panels, PANELS.items(), strict=True):
        for size in options.group_sizes:
            pairs = [(ours[prompt, size], theirs[prompt]) for prompt in PROMPTS]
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
