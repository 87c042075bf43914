"""Building the JSON result of an evaluation. docs/evaluation.md describes its fields."""

from collections.abc import Mapping
from typing import Any

from umbel.report.jsonl import plain
from umbel.rollouts.metrics import Tally
from umbel.scripts.eval.evaluator import Outcome
from umbel.scripts.eval.intervals import estimate
from umbel.scripts.eval.options import EvalArguments, EvalConfig
from umbel.scripts.eval.problems import Problems

FORMAT_VERSION = 2

_SETTINGS = (
    *("num_generations", "pass_k", "pass_reward", "pass_threshold", "reward_weights", "temperature", "top_p", "top_k"),
    *("min_p", "repetition_penalty", "max_completion_length", "seed"),
)
_LOG_ONLY_FIELDS = {"format_version", "attempt", "time", "step", "split", "group", "advantage", "token_advantages"}


def document_of(results: list[dict[str, Any]], lists_results: bool) -> dict[str, Any]:
    """Return the content of the output file. A command that version 1 can describe still gets that version."""
    if lists_results:
        return {"format_version": FORMAT_VERSION, "results": results}
    return {"format_version": 1} | {key: value for key, value in results[0].items() if key not in ("step", "worse")}


def result_of(
    run: EvalArguments, args: EvalConfig, problems: Problems, outcomes: list[Outcome], step: int | None
) -> dict[str, Any]:
    """Build one model's result on one dataset. `outcomes` holds its outcome, and then any baseline's."""
    counts, settings = args.pass_k or [], {name: getattr(args, name) for name in _SETTINGS}
    if args.for_evaluation().is_greedy:
        settings["temperature"] = 0.0
    result: dict[str, Any] = {
        "dataset": problems.name,
        "step": step,
        "problems": len(problems.rows),
        "confidence": run.confidence,
        "settings": settings,
    }
    roles = dict(zip(("model", "baseline"), outcomes, strict=False))
    result |= {role: _scores(outcome, counts, run.confidence) for role, outcome in roles.items()}
    if len(outcomes) > 1:
        model, baseline = (each.tallies for each in outcomes)
        if not model.keys() & baseline.keys():
            raise ValueError("No problem has a reward under both models. Make the reward function return a number.")
        result["comparison"] = _comparison(model, baseline, counts, run.confidence)
        result["worse"] = _worse(model, baseline, problems)
    if problems.parts:
        parts = [{"value": name} | _part(rows, roles, counts, run.confidence) for name, rows in problems.parts.items()]
        result["breakdown"] = {"column": run.breakdown_column, "parts": parts}
    return result


def _rates(tallies: Mapping[int, Tally], counts: list[int], confidence: float) -> dict[str, Any]:
    passes = {k: [each.pass_at(k) for each in tallies.values()] for k in counts}
    return {f"pass@{k}": estimate(values, confidence)._asdict() for k, values in passes.items()}


def _scores(outcome: Outcome, counts: list[int], confidence: float) -> dict[str, Any]:
    tallies = outcome.tallies
    rates = _rates(tallies, counts, confidence)
    completions = [{name: line[name] for name in line if name not in _LOG_ONLY_FIELDS} for line in outcome.completions]
    return {
        "name": outcome.model,
        **rates,
        "metrics": plain({name: value for name, value in outcome.metrics.items() if name not in rates}),
        "rows": [{"row": row, **vars(tally)} for row, tally in tallies.items()],
        **({"completions": completions} if completions else {}),
    }


def _part(rows: list[int], roles: dict[str, Outcome], counts: list[int], confidence: float) -> dict[str, Any]:
    """Return the pass rates on some of the rows. A model that has a reward on none of them is left out."""
    own = {role: {row: each.tallies[row] for row in rows if row in each.tallies} for role, each in roles.items()}
    part = {"problems": len(rows)} | {role: _rates(each, counts, confidence) for role, each in own.items() if each}
    if own["model"].keys() & own.get("baseline", {}).keys():
        part["comparison"] = _comparison(own["model"], own["baseline"], counts, confidence)
    return part


def _worse(model: Mapping[int, Tally], baseline: Mapping[int, Tally], problems: Problems) -> list[dict[str, Any]]:
    """Return the problems whose pass@1 is below the baseline's, with the largest drop first."""
    gaps = {row: model[row].pass_at(1) - baseline[row].pass_at(1) for row in model if row in baseline}
    return [
        {"row": row, "prompt": problems.excerpt(row), "model": vars(model[row]), "baseline": vars(baseline[row])}
        for row in sorted(gaps, key=lambda row: round(gaps[row], 9))
        if gaps[row] < 0
    ]


def _comparison(
    model: Mapping[int, Tally], baseline: Mapping[int, Tally], counts: list[int], confidence: float
) -> dict[str, Any]:
    """Compare two models with paired differences, so that the difficulty of each problem cancels out."""
    rows = [row for row in model if row in baseline]
    comparison: dict[str, Any] = {"problems": len(rows)}
    for k in counts:
        gaps = [model[row].pass_at(k) - baseline[row].pass_at(k) for row in rows]
        comparison[f"pass@{k}"] = estimate(gaps, confidence, least=-1.0)._asdict() | {
            "wins": sum(gap > 0 for gap in gaps),
            "losses": sum(gap < 0 for gap in gaps),
            "ties": gaps.count(0),
        }
    return comparison
