"""Selecting the best and worst group of each logged step, and shortening them until a browser can hold them all."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, groupby
from operator import itemgetter
from statistics import fmean
from typing import Any, NamedTuple, TypeAlias

from umbel.report.files import LoggedCompletion
from umbel.report.text import as_text, both_ends, shorten, visible
from umbel.report.transcripts import LoggedMessage, LoggedTranscript, call_text, why_it_ended

LoggedGroup: TypeAlias = list[LoggedCompletion]
Extremes: TypeAlias = dict[str, dict[int, dict[str, LoggedGroup]]]  # split → step → heading → group


class _Detail(NamedTuple):
    completions: int  # per group
    characters: int  # per text
    messages: int  # per transcript


_DETAILS = [
    _Detail(32, 20_000, 200),
    _Detail(16, 4000, 60),
    _Detail(8, 2000, 30),
    _Detail(4, 1000, 16),
    _Detail(2, 600, 8),
    _Detail(2, 200, 2),
]
_BUDGET = 20_000_000  # characters of JSON


def collect_extremes(lines: Iterable[Mapping[str, Any]]) -> Extremes:
    """Select each step's best and worst group, reading one step at a time.

    If a step was evaluated twice, the later evaluation is used.
    """
    extremes: Extremes = {}
    for (split, step, _), together in groupby(lines, itemgetter("split", "step", "time")):
        groups = [list(map(LoggedCompletion.from_line, group)) for _, group in groupby(together, itemgetter("group"))]
        extremes.setdefault(split, {})[step] = _choose(groups)
    return extremes


def completion_logs(runs: Sequence[Extremes]) -> list[dict[str, Any]]:
    """Return a log for each run and split, in the most detail that fits the size budget. No step is left out."""
    logs = [
        (run, split, sorted(steps.items()))
        for run, extremes in enumerate(runs)
        for split, steps in sorted(extremes.items(), key=lambda item: item[0] != "train")
    ]
    every_step = [item for _, _, steps in logs for item in steps]
    detail = next((detail for detail in _DETAILS[:-1] if _fits(every_step, detail)), _DETAILS[-1])
    return [
        {"run": run, "split": visible(split), "steps": [_step(*item, detail) for item in steps]}
        for run, split, steps in logs
    ]


def _fits(steps: Sequence[tuple[int, Mapping[str, LoggedGroup]]], detail: _Detail) -> bool:
    """Return whether the steps fit the budget. A long log is judged by its first steps, once those exceed it."""
    sizes = (len(json.dumps(_step(*item, detail))) for item in steps)
    return all(total <= _BUDGET for total in accumulate(sizes))


def _choose(groups: list[LoggedGroup]) -> dict[str, LoggedGroup]:
    if len(groups) == 1:
        return {"Only group": groups[0]}
    means = {number: mean for number, group in enumerate(groups) if (mean := _mean_reward(group)) is not None}
    if len(means) < 2:
        return {"First group": groups[0], "Last group": groups[-1]}
    best, *_, worst = sorted(means, key=lambda number: -means[number])
    return {"Best group": groups[best], "Worst group": groups[worst]}


def _mean_reward(group: LoggedGroup) -> float | None:
    rewards = [one.reward for one in group if one.reward is not None]
    return fmean(rewards) if rewards else None


def _step(step: int, groups: Mapping[str, LoggedGroup], detail: _Detail) -> dict[str, Any]:
    return {"step": step, "groups": [_group(heading, group, detail) for heading, group in groups.items()]}


def _group(heading: str, group: LoggedGroup, detail: _Detail) -> dict[str, Any]:
    ranked = sorted(group, key=lambda one: (one.reward is None, -(one.reward or 0)))
    return {
        "heading": heading,
        "reward": _mean_reward(group),
        "row": group[0].row,
        "size": len(group),
        "distinct": len({one.completion for one in group}),
        "prompt": visible(shorten(group[0].prompt, detail.characters)),
        "images": _names(group[0].images),
        "columns": _fields(group[0].columns, detail),
        "completions": [_completion(one, detail) for one in both_ends(ranked, detail.completions)],
    }


def _completion(one: LoggedCompletion, detail: _Detail) -> dict[str, Any]:
    return {
        "text": None if one.transcript else visible(shorten(one.completion, detail.characters)),
        "transcript": _transcript(one.transcript, detail) if one.transcript else None,
        "reward": one.reward,
        "rewards": [(visible(name), value) for name, value in one.rewards.items()],
        "advantage": one.advantage,
        "length": one.length,
        "finished": one.finished,
        "extras": _fields(one.extras, detail),
    }


def _transcript(transcript: LoggedTranscript, detail: _Detail) -> dict[str, Any]:
    shown = both_ends(transcript["messages"], detail.messages)
    return {
        "messages": [_message(message, detail.characters // 2) for message in shown],
        "omitted": len(transcript["messages"]) - len(shown),
        "ending": visible(shorten(why_it_ended(transcript), detail.characters)),
        "crashed": transcript["ending"] == "crashed",
    }


def _message(message: LoggedMessage, limit: int) -> dict[str, Any]:
    texts = {
        "role": message["role"],
        "name": message["name"] or "",
        "reasoning": message["reasoning"],
        "content": message["content"],
        "calls": "\n".join(map(call_text, message["calls"])),
    }
    shortened = {name: visible(shorten(text, limit)) for name, text in texts.items()}
    return shortened | {"turn": message["turn"], "reward": message["reward"], "images": _names(message["images"])}


def _names(images: Iterable[Any] | None) -> list[str]:
    return [name for name in images or () if isinstance(name, str)]


def _fields(values: Mapping[str, Any], detail: _Detail) -> list[tuple[str, str]]:
    return [(visible(name), shorten(as_text(value), detail.characters // 4)) for name, value in values.items()]
