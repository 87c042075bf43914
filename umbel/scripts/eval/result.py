"""Building the JSON result of an evaluation. docs/evaluation.md describes its fields."""

from typing import Any

from umbel.report.jsonl import plain
from umbel.scripts.eval.evaluator import Outcome
from umbel.scripts.eval.intervals import estimate
from umbel.scripts.eval.options import EvalArguments, EvalConfig

FORMAT_VERSION = 1

_SETTINGS = (
    *("num_generations", "pass_k", "pass_reward", "pass_threshold", "reward_weights", "temperature", "top_p", "top_k"),
    *("min_p", "repetition_penalty", "max_completion_length", "seed"),
)
_LOG_ONLY_FIELDS = {"format_version", "attempt", "time", "step", "split", "group", "advantage", "token_advantages"}


def result_of(run: EvalArguments, args: EvalConfig, problems: int, outcomes: list[Outcome]) -> dict[str, Any]:
    """Build the result from `outcomes`, which holds the model's outcome and then the baseline's, if there is one."""
    counts, settings = args.pass_k or [], {name: getattr(args, name) for name in _SETTINGS}
    if args.for_evaluation().is_greedy:
        settings["temperature"] = 0.0
    result = {
        "format_version": FORMAT_VERSION,
        "dataset": run.dataset_name,
        "problems": problems,
        "confidence": run.confidence,
        "settings": settings,
    }
    for role, outcome in zip(("model", "baseline"), outcomes, strict=False):
        result[role] = _scores(outcome, counts, run.confidence)
    if len(outcomes) > 1:
        result["comparison"] = _comparison(outcomes[0], outcomes[1], counts, run.confidence)
    return result


def _scores(outcome: Outcome, counts: list[int], confidence: float) -> dict[str, Any]:
    tallies = outcome.tallies
    rates = {f"pass@{k}": estimate([each.pass_at(k) for each in tallies.values()], confidence) for k in counts}
    completions = [{name: line[name] for name in line if name not in _LOG_ONLY_FIELDS} for line in outcome.completions]
    return {
        "name": outcome.model,
        **{name: rate._asdict() for name, rate in rates.items()},
        "metrics": plain({name: value for name, value in outcome.metrics.items() if name not in rates}),
        "rows": [{"row": row, **vars(tally)} for row, tally in tallies.items()],
        **({"completions": completions} if completions else {}),
    }


def _comparison(model: Outcome, baseline: Outcome, counts: list[int], confidence: float) -> dict[str, Any]:
    """Compare two models with paired differences, so that the difficulty of each problem cancels out."""
    if not (rows := [row for row in model.tallies if row in baseline.tallies]):
        raise ValueError("No problem has a reward under both models. Make the reward function return a number.")
    comparison: dict[str, Any] = {"problems": len(rows)}
    for k in counts:
        gaps = [model.tallies[row].pass_at(k) - baseline.tallies[row].pass_at(k) for row in rows]
        comparison[f"pass@{k}"] = estimate(gaps, confidence, least=-1.0)._asdict() | {
            "wins": sum(gap > 0 for gap in gaps),
            "losses": sum(gap < 0 for gap in gaps),
            "ties": gaps.count(0),
        }
    return comparison
