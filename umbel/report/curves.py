"""Collecting each metric's curve, and arranging the curves into the report's chart sections."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from umbel.report.text import visible
from umbel.report.titles import titled

Curves: TypeAlias = dict[str, dict[str, dict[int, float | None]]]  # metric → split → step → value

_CONSTANT = "Constant metrics"
_OTHER = "Other metrics"  # metrics that no pattern matches, which are usually user-defined
_DETAILS = (
    *("reward_std", "rewards/*", "completions/*", "episodes/*", "tools/*", "clip_ratio/*", "sampling/*", "samples/*"),
    *("sample/*", "prompts/*", "logps/*", "logits/*", "learning_rate", "epoch", "num_tokens", "num_input_tokens_seen"),
    *("skipped_steps", "runtime", "samples_per_second", "steps_per_second", "model_preparation_time"),
)
# For each section, a mapping from metric patterns to chart titles, as `titled` expects.
_SECTIONS: dict[str, dict[str, str]] = {
    "Reward": {
        "reward": "Total reward",
        "pass@*": "pass@*",
        "rewards/*/mean": "Reward: *",
        "frac_reward_zero_std": "Zero-variance groups",
        "rewards/accuracies": "Preference accuracy",
        "rewards/margins": "Reward margin",
    },
    "Policy": {
        "loss": "Loss",
        "mean_token_accuracy": "Token accuracy",
        "kl": "KL",
        "minillm/reverse_kl": "Reverse KL to the teacher",
        "entropy": "Entropy",
        "completions/mean_length": "Completion length (tokens)",
        "completions/clipped_ratio": "Truncated completions",
        "grad_norm": "Gradient norm",
    },
    _OTHER: {},
    "Step time (seconds)": {"step_time": "Total", "time/*": "Phase: *"},
    "Details": {pattern: pattern for pattern in _DETAILS},
}
_PHASES = {f"time/{phase}" for phase in ("syncing", "sampling", "rewarding", "scoring")}
_IDLE_SECONDS = 1e-3  # a phase that never took longer gets no chart
_EVALUATION_MARK = "_samples_per_second"  # Trainer logs this with every evaluation, under its prefix
# Trainer logs these once, as totals for the whole run.
_TOTALS = {"train_loss", "train_runtime", "train_samples_per_second", "train_steps_per_second", "total_flos"}


def collect_curves(lines: Iterable[Mapping[str, Any]]) -> Curves:
    """Group a run's metrics by name, split and step. Evaluation prefixes are removed from the names."""
    curves: Curves = defaultdict(lambda: defaultdict(dict))
    for line in lines:
        marked = (name.removesuffix(_EVALUATION_MARK) for name in line["metrics"] if name.endswith(_EVALUATION_MARK))
        split = min(marked, key=len, default="train")
        prefix = "" if split == "train" else f"{split}_"
        for name, value in line["metrics"].items():
            if name not in _TOTALS and (value is None or isinstance(value, int | float)):
                curves[name.removeprefix(prefix)][split if name.startswith(prefix) else "train"][line["step"]] = value
    return curves


def chart_sections(runs: Sequence[Curves]) -> list[dict[str, Any]]:
    """Return sections with one chart per metric and one line per run and split.

    The main metrics come first, and those that never changed are moved to a folded section at the end.
    """
    left = {metric: metric for curves in runs for metric in curves}
    titles = {}
    for section, wanted in _SECTIONS.items():
        titles[section] = titled(left, wanted)
        left = {metric: metric for metric in left if metric not in titles[section]}
    titles[_OTHER] = left
    charts: dict[str, list[dict[str, Any]]] = {section: [] for section in [*titles, _CONSTANT]}
    for section, named in titles.items():
        for chart in filter(None, (_chart(*each, runs) for each in named.items())):
            charts[_CONSTANT if _is_constant(chart["lines"]) else section].append(chart)
    return [{"title": title, "charts": each, "folded": title == _CONSTANT} for title, each in charts.items() if each]


def _is_constant(lines: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether all lines hold the same finite value. A metric that was logged only once may still change."""
    values = {value for line in lines for _, value in line["points"]}
    return len(values) == 1 and None not in values and any(len(line["points"]) > 1 for line in lines)


def _chart(metric: str, title: str, runs: Sequence[Curves]) -> dict[str, Any] | None:
    lines: list[dict[str, Any]] = [
        {"run": run, "split": visible(split), "points": sorted(points.items())}
        for run, curves in enumerate(runs)
        for split, points in curves.get(metric, {}).items()
    ]
    if metric in _PHASES and max(value or 0 for line in lines for _, value in line["points"]) < _IDLE_SECONDS:
        return None
    return {"metric": visible(metric), "title": visible(title), "lines": lines}
