"""The report's text about runs: their health, their run records and how those differ, and where their time went."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from umbel.report.curves import Curves
from umbel.report.files import starting_step
from umbel.report.health import check_health, health_summary
from umbel.report.record import read_latest_record
from umbel.report.text import as_text, shorten

_LONGEST = 2000
# These phases do not overlap, unlike `time/sampler_idle` and any timings that the user logs.
_PHASES = ("syncing", "sampling", "rewarding", "scoring", "training")
# These differ between any two runs, or repeat the options.
_NOT_COMPARED = {"output_dir", "run_name", "logging_dir", "Command", "Options"}


class Overview(NamedTuple):
    verdict: str
    findings: list[str]
    record: dict[str, Any] | None
    facts: dict[str, str]
    seconds: dict[str, float]


def run_overview(run: Path, lines: Sequence[Mapping[str, Any]], curves: Curves) -> Overview:
    """Describe a run, given the lines of its metrics file and the curves that were collected from them."""
    record = read_latest_record(run)
    history = [(line["step"], line["metrics"]) for line in lines]
    findings = check_health(history, record["options"] if record else {})
    verdict = health_summary(history, findings).partition("\n")[0]
    return Overview(
        verdict if "step_time" in curves else "No training step was logged, so there is nothing to check.",
        [finding.text for finding in findings],
        record,
        {name: _shown(value) for name, value in (_facts(record) if record else {}).items() if value},
        _seconds(curves, starting_step(run, lines[0]["attempt"])),
    )


def differences(records: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    """Return the inputs and options that differ between the records, each with its value in every record.

    An option that only some of the trainers have counts as a difference only if one of the runs changed it.
    """
    facts = list(map(_facts, records))
    settings = [own | record["script"] | record["options"] for own, record in zip(facts, records, strict=True)]
    chosen = {name for own, record in zip(facts, records, strict=True) for name in (*own, *record["changed_options"])}
    found = {}
    for name in dict.fromkeys(name for each in (*facts, *settings) for name in each if name not in _NOT_COMPARED):
        values = [each[name] for each in settings if name in each]
        if any(value != values[0] for value in values) or (len(values) < len(settings) and name in chosen):
            found[_shown(name)] = [_shown(each.get(name, "–")) for each in settings]
    return found


def as_duration(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 3600 else ("min", 60) if seconds >= 60 else ("s", 1)
    return f"{seconds / size:.1f} {unit}"


def _seconds(curves: Curves, start: int) -> dict[str, float]:
    """Return the total time of each phase, for a log that begins after `start` steps."""

    def total(metric: str) -> float:
        points = sorted(curves.get(metric, {}).get("train", {}).items())
        earlier = [start, *(step for step, _ in points)]  # a logged time is the mean over the steps since the last log
        return sum((value or 0) * (step - last) for (step, value), last in zip(points, earlier, strict=False))

    seconds = {phase: total(f"time/{phase}") for phase in _PHASES}
    seconds["other"] = total("step_time") - sum(seconds.values())
    evaluations = [points for split, points in curves.get("runtime", {}).items() if split != "train"]
    seconds["evaluation"] = sum(value or 0 for points in evaluations for value in points.values())
    return {phase: max(value, 0) for phase, value in seconds.items()}


def _shown(value: Any) -> str:
    return shorten(as_text(value), _LONGEST)


def _facts(record: dict[str, Any]) -> dict[str, Any]:
    train, prompt_format, options = record["data"]["train"], record["prompt_format"], record["options"]
    return {
        "Command": shlex.join(record["command"] or ()),
        "Algorithm": record["algorithm"],
        "Model": record["model"]["name"],
        "Parent run": record["parent"] and f"{record['parent']['path']}, step {record['parent']['step']}",
        "Training data": ", ".join(filter(None, [train["path"] or train["name"], train["fingerprint"]])),
        "System prompt": prompt_format["system_prompt"],
        **{kind.capitalize(): "\n".join(map(_code, sources)) for kind, sources in record["code"].items()},
        "Options": "\n".join(f"{name} = {as_text(options[name])}" for name in record["changed_options"]),
        "Versions": ", ".join(f"{name} {version}" for name, version in record["versions"].items()),
        "Hardware": "{processes} × {device}".format(**record["hardware"]),
    }


def _code(source: dict[str, Any]) -> str:
    return " ".join(filter(None, [source["name"], source["path"], (source.get("sha256") or "")[:8]]))
