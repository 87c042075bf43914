"""Formatting an evaluation's result as plain text, which survives being logged or pasted."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from umbel.report.text import aligned, as_number, shorten, visible
from umbel.report.titles import titled

_WORSE_SHOWN = 10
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


def as_tables(results: Sequence[Mapping[str, Any]]) -> str:
    """Format the results by dataset. In a sweep, each model gets one line, and the last one is also shown in full."""
    datasets = dict.fromkeys(result["dataset"] for result in results)
    blocks = []
    for dataset in datasets:
        own = [result for result in results if result["dataset"] == dataset]
        blocks += [[f"dataset: {dataset}"]] if len(datasets) > 1 else []
        blocks += [_sweep(own)] if len(own) > 1 else []
        blocks += [_details(own[-1]), _breakdown(own[-1]), _worse(own[-1])]
    return visible("\n\n".join("\n".join(block) for block in blocks if block))


def _roles(result: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Return the headings of the models' columns, and of the columns that compare them."""
    compared = ["difference", "wins/ties/losses"] if "comparison" in result else []
    return [role for role in ("model", "baseline") if role in result], compared


def _details(result: Mapping[str, Any]) -> list[str]:
    roles, compared = _roles(result)
    rates = ([name, *_rates(result, roles, name)] for name in _rate_names(result))
    lines = aligned([["", *roles, *compared], *rates, *_metrics([result[role]["metrics"] for role in roles])])
    return [*(f"{role}: {result[role]['name']}" for role in roles), *_summary(result, roles), "", *lines]


def _sweep(results: Sequence[Mapping[str, Any]]) -> list[str]:
    names, (_, compared) = _rate_names(results[0]), _roles(results[-1])
    rows = [["model", "step", *names, *compared]]
    for result in results:
        rates = [_with_interval(result["model"][name], ".1%") for name in names]
        step = "-" if result["step"] is None else str(result["step"])
        rows.append([_cell(result["model"]["name"]), step, *rates, *_rates(result, [], "pass@1")])
    best = max(results, key=lambda result: result["model"]["pass@1"]["value"])
    against = [f"difference: pass@1 minus that of {results[-1]['baseline']['name']}"] if compared else []
    return [*aligned(rows), *against, f"highest pass@1: {best['model']['name']}"]


def _breakdown(result: Mapping[str, Any]) -> list[str]:
    if not (breakdown := result.get("breakdown")):
        return []
    roles, compared = _roles(result)
    rows = [
        [_cell(shorten(part["value"], 60)), f"{part['problems']:,}", *_rates(part, roles, "pass@1")]
        for part in breakdown["parts"]
    ]
    return aligned([[f"pass@1 by {_cell(breakdown['column'])}", "problems", *roles, *compared], *rows])


def _worse(result: Mapping[str, Any]) -> list[str]:
    if not (worse := result.get("worse")):
        return []
    rows = [["row", "baseline", "model", "prompt"]]
    for each in worse[:_WORSE_SHOWN]:
        passes = ("{passed}/{count}".format(**each[role]) for role in ("baseline", "model"))
        rows.append([str(each["row"]), *passes, _cell(each["prompt"])])
    shown = f", of which these {_WORSE_SHOWN} dropped most" if len(worse) > _WORSE_SHOWN else ""
    return [f"problems that got worse: {len(worse):,}{shown}", *aligned(rows)]


def _cell(text: str) -> str:
    return visible(" ".join(text.split()))


def _summary(result: Mapping[str, Any], roles: list[str]) -> Iterator[str]:
    settings, problems = result["settings"], result["problems"]
    sampling = f"at temperature {settings['temperature']:g}" if settings["temperature"] else "greedy"
    yield f"problems: {problems:,}, completions per problem: {settings['num_generations']}, {sampling}"
    yield f"pass criterion: {settings['pass_reward'] or 'the reward'} is at least {settings['pass_threshold']:g}"
    yield f"in brackets: {result['confidence'] * 100:g}% confidence intervals over problems"
    for role in roles:
        if left_out := problems - len(result[role]["rows"]):
            yield f"problems left out for the {role}, since none of their completions has that reward: {left_out:,}"


def _rate_names(result: Mapping[str, Any]) -> list[str]:
    return [f"pass@{k}" for k in result["settings"]["pass_k"]]


def _rates(result: Mapping[str, Any], roles: list[str], name: str) -> list[str]:
    cells = [_with_interval(result[role][name], ".1%") if role in result else "-" for role in roles]
    if gap := result.get("comparison", {}).get(name):
        cells += [_with_interval(gap, "+.1%"), "{wins}/{ties}/{losses}".format(**gap)]
    return cells


def _with_interval(estimate: Mapping[str, float], form: str) -> str:
    value, low, high = (format(estimate[part], form) for part in ("value", "low", "high"))
    return f"{value} [{low}, {high}]"


def _metrics(metrics: list[Mapping[str, float]]) -> Iterator[list[str]]:
    for name, title in titled({name: None for each in metrics for name in each}, _SHOWN).items():
        yield [visible(title), *(as_number(each.get(name)) for each in metrics)]
