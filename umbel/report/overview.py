"""The report's text about a run: the facts from its run record, and the findings of the health check."""

import shlex
from pathlib import Path
from typing import Any, NamedTuple

from umbel.report.files import read_metrics
from umbel.report.health import check_health
from umbel.report.record import read_latest_record
from umbel.report.text import as_text, shorten

_LONGEST = 2000


class Overview(NamedTuple):
    findings: list[str]
    facts: dict[str, str]


def run_overview(run: Path) -> Overview:
    record = read_latest_record(run)
    history = [(line["step"], line["metrics"]) for line in read_metrics(run)]
    findings = check_health(history, record["options"] if record else {})
    facts = {
        name: shorten(as_text(value), _LONGEST) for name, value in (_facts(record) if record else {}).items() if value
    }
    return Overview([finding.text for finding in findings], facts)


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
