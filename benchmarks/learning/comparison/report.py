"""The table and the plot of the comparison."""

import math
from pathlib import Path
from statistics import mean, stdev
from typing import TypedDict

import matplotlib.pyplot as plt

PLAIN = "Plain"  # the baseline variant of each setting
COLUMNS = {
    "iw/ess": "`iw/ess`",
    "lone_success": "Advantage kept by a lone success",
    "samples/kept_ratio": "Fraction trained on",
}


class Run(TypedDict):
    """The results of one run. `seconds` and the metrics in `means` cover only training steps, not evaluations."""

    steps: list[int]
    accuracies: list[float]
    seconds: float
    means: dict[str, float]


Results = dict[str, dict[str, list[Run]]]  # by setting, variant and seed


def with_error(values: list[float], sign: str = "") -> str:
    """Format the mean of the values with its standard error."""
    error = f" ± {stdev(values) / math.sqrt(len(values)):.3f}" if len(values) > 1 else ""
    return f"{mean(values):{sign}.3f}{error}"


def table(results: Results) -> str:
    """Return the results as a Markdown table. Differences from the plain variant are paired by seed."""
    rows = [["Setting", "Variant", "Final accuracy", "Minus plain", "Seeds ahead", *COLUMNS.values(), "Seconds"]]
    for setting, variants in results.items():
        for variant, runs in variants.items():
            finals = [run["accuracies"][-1] for run in runs]
            gains = [final - plain["accuracies"][-1] for final, plain in zip(finals, variants[PLAIN], strict=True)]
            paired = [with_error(gains, "+"), f"{sum(gain > 0 for gain in gains)} of {len(gains)}"]
            logged = [[run["means"][name] for run in runs if name in run["means"]] for name in COLUMNS]
            rows.append([setting, variant, with_error(finals), *(["", ""] if variant == PLAIN else paired)])
            rows[-1] += [f"{mean(values):.2f}" if values else "" for values in logged]
            rows[-1].append(f"{mean(run['seconds'] for run in runs):.0f}")
    rows.insert(1, ["---"] * len(rows[0]))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def plot(results: Results, path: Path) -> None:
    size = (2.7 * len(results), 3.3)
    figure, panels = plt.subplots(1, len(results), figsize=size, layout="constrained", sharey=True, squeeze=False)
    names = list(dict.fromkeys(variant for variants in results.values() for variant in variants))
    for axes, (setting, variants) in zip(panels[0], results.items(), strict=True):
        for variant, runs in variants.items():
            color, steps = f"C{names.index(variant)}", runs[0]["steps"]
            for run in runs:
                axes.plot(steps, run["accuracies"], color, alpha=0.15, lw=0.7)
            means = [mean(values) for values in zip(*(run["accuracies"] for run in runs), strict=True)]
            axes.plot(steps, means, f"{color}o-", lw=1.8, ms=3, label=variant, zorder=3)
        axes.set(title=setting.capitalize(), xlabel="Step", ylim=(0, 1))
        axes.legend(frameon=False, fontsize=8, loc="upper left")
    panels[0, 0].set_ylabel("Held-out accuracy")
    figure.suptitle("Means over seeds, with single seeds in the background", fontsize=10)
    figure.savefig(path, dpi=110)
    plt.close(figure)
