"""Formatting an evaluation's result as plain text, which survives being logged or pasted."""

from collections.abc import Iterator, Mapping
from typing import Any

from umbel.report.text import as_number, visible
from umbel.report.titles import titled

_SHOWN = {
    "reward": "mean reward",
    "rewards/*/mean": "  *",
    "rewards/*/failed_ratio": "  failed calls of *",
    "completions/mean_length": "mean length",
    "completions/clipped_ratio": "share truncated",
    "episodes/mean_turns": "mean turns",
    "tools/call_frequency": "mean tool calls",
    "episodes/policy_error_ratio": "share ended by a policy error",
    "episodes/ended/crashed": "share crashed",
}


def as_table(result: Mapping[str, Any]) -> str:
    roles = [role for role in ("model", "baseline") if role in result]
    compared = ["difference", "wins/ties/losses"] if "comparison" in result else []
    rows = [["", *roles, *compared], *_rates(result, roles), *_metrics([result[role]["metrics"] for role in roles])]
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    lines = ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    names = [f"{role}: {result[role]['name']}" for role in roles]
    return visible("\n".join([*names, *_summary(result, roles), "", *lines]))


def _summary(result: Mapping[str, Any], roles: list[str]) -> Iterator[str]:
    settings, problems = result["settings"], result["problems"]
    sampling = f"at temperature {settings['temperature']:g}" if settings["temperature"] else "greedy"
    yield f"problems: {problems:,}, completions per problem: {settings['num_generations']}, {sampling}"
    yield f"pass criterion: {settings['pass_reward'] or 'the reward'} is at least {settings['pass_threshold']:g}"
    yield f"in brackets: {result['confidence'] * 100:g}% confidence intervals over problems"
    for role in roles:
        if left_out := problems - len(result[role]["rows"]):
            yield f"problems left out for the {role}, since none of their completions has that reward: {left_out:,}"


def _rates(result: Mapping[str, Any], roles: list[str]) -> Iterator[list[str]]:
    for name in (f"pass@{k}" for k in result["settings"]["pass_k"]):
        row = [name, *(_with_interval(result[role][name], ".1%") for role in roles)]
        if gap := result.get("comparison", {}).get(name):
            row += [_with_interval(gap, "+.1%"), "{wins}/{ties}/{losses}".format(**gap)]
        yield row


def _with_interval(estimate: Mapping[str, float], form: str) -> str:
    value, low, high = (format(estimate[part], form) for part in ("value", "low", "high"))
    return f"{value} [{low}, {high}]"


def _metrics(metrics: list[Mapping[str, float]]) -> Iterator[list[str]]:
    for name, title in titled({name: None for each in metrics for name in each}, _SHOWN).items():
        yield [visible(title), *(as_number(each.get(name)) for each in metrics)]
