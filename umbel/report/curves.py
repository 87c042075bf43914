"""Which metrics the report draws, and their points."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, TypeAlias

from umbel.report.text import visible

Curves: TypeAlias = dict[str, dict[str, dict[int, float | None]]]  # metric → split → step → value

# Each section's charts, by metric and title. `*` matches any name, and the title repeats it.
_SECTIONS = {
    "Reward": {
        "reward": "Total reward",
        "rewards/*/mean": "Reward: *",
        "frac_reward_zero_std": "Groups with equal rewards",
        "rewards/margins": "Reward margin",
    },
    "Policy": {
        "kl": "KL",
        "minillm/reverse_kl": "Reverse KL to the teacher",
        "entropy": "Entropy",
        "completions/mean_length": "Length in tokens",
        "completions/clipped_ratio": "Completions cut short",
        "loss": "Loss",
        "grad_norm": "Gradient norm",
    },
    "Seconds in a step": {"step_time": "Whole step", "time/*": "Phase: *"},
}
_IDLE_SECONDS = 1e-3  # a phase that never took longer gets no chart
_EVALUATION_MARK = "_samples_per_second"  # Trainer logs this with every evaluation, under its prefix


def collect_curves(lines: Iterable[Mapping[str, Any]]) -> Curves:
    """A run's metrics, with the prefix of an evaluation's taken off."""
    curves: Curves = defaultdict(lambda: defaultdict(dict))
    for line in lines:
        marked = (name.removesuffix(_EVALUATION_MARK) for name in line["metrics"] if name.endswith(_EVALUATION_MARK))
        split = min(marked, key=len, default="train")
        prefix = "" if split == "train" else f"{split}_"  # `train_loss` is the whole run's mean, not a last `loss`
        for name, value in line["metrics"].items():
            if value is None or isinstance(value, int | float):
                curves[name.removeprefix(prefix)][split][line["step"]] = value
    return curves


def chart_sections(runs: Sequence[Curves]) -> list[dict[str, Any]]:
    """The charts that these runs have values for, each with a line for every run and split."""
    sections = [{"title": title, "charts": list(_charts(wanted, runs))} for title, wanted in _SECTIONS.items()]
    return [section for section in sections if section["charts"]]


def _charts(wanted: Mapping[str, str], runs: Sequence[Curves]) -> Iterator[dict[str, Any]]:
    logged = dict.fromkeys(metric for curves in runs for metric in curves)
    for pattern, title in wanted.items():
        before, _, after = pattern.partition("*")
        for metric in (metric for metric in logged if fnmatchcase(metric, pattern)):
            lines: list[dict[str, Any]] = [
                {"run": run, "split": visible(split), "points": sorted(points.items())}
                for run, curves in enumerate(runs)
                for split, points in curves.get(metric, {}).items()
            ]
            values = (value or 0 for line in lines for _, value in line["points"])
            is_idle_phase = metric.startswith("time/") and max(values) < _IDLE_SECONDS
            if not is_idle_phase:
                name = metric.removeprefix(before).removesuffix(after)
                yield {"metric": visible(metric), "title": visible(title.replace("*", name)), "lines": lines}
