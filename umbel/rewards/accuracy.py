"""Rewards for the right answer to a maths problem, which is in the column `solution`."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from umbel.rewards.answers import Verdict, check_answer
from umbel.rewards.form import configured
from umbel.rewards.text import Reply, text_of, text_with_reasoning

LogExtra: TypeAlias = Callable[[str, list[Any]], None]

_UNFINISHED = Verdict(False, "[incomplete reasoning]", "[incomplete reasoning]")


def accuracy_reward(
    completions: Sequence[Reply], solution: Sequence[str], log_extra: LogExtra | None = None, **kwargs: Any
) -> list[float | None]:
    r"""1 if the completion's `\boxed{}` answer equals the solution's, 0 if not, and None if the solution has none."""
    verdicts = [check_answer(*pair) for pair in zip(map(text_of, completions), solution, strict=True)]
    return _rewards(verdicts, log_extra)


def reasoning_accuracy_reward(
    completions: Sequence[Reply],
    solution: Sequence[str],
    reasoning_delimiters: Sequence[str] | None = None,
    log_extra: LogExtra | None = None,
    **kwargs: Any,
) -> list[float | None]:
    """`accuracy_reward` of what follows the reasoning, which `</think>` ends by default. 0 if it never ends."""
    delimiters = ["</think>"] if reasoning_delimiters is None else reasoning_delimiters

    def verdict(text: str, expected: str) -> Verdict:
        end = next((delimiter for delimiter in delimiters if delimiter in text), None)
        return _UNFINISHED if end is None else check_answer(text.rpartition(end)[2], expected)

    texts = map(text_with_reasoning, completions)
    return _rewards([verdict(*pair) for pair in zip(texts, solution, strict=True)], log_extra)


def get_cosine_scaled_reward(
    max_len: int,
    min_value_wrong: float = -1.0,
    max_value_wrong: float = -0.5,
    min_value_correct: float = 0.5,
    max_value_correct: float = 1.0,
) -> Callable[..., list[float | None]]:
    """A reward that favours short right answers and long wrong ones, along half a cosine up to `max_len` tokens."""
    if max_len < 1:
        raise ValueError(f"`max_len` is {max_len}, but must be at least 1.")
    wrong, right = (min_value_wrong, max_value_wrong), (max_value_correct, min_value_correct)
    return configured(cosine_scaled_reward, max_len, wrong, right)


def cosine_scaled_reward(
    max_len: int,
    wrong: tuple[float, float],
    right: tuple[float, float],
    /,
    completions: Sequence[Reply],
    solution: Sequence[str],
    completion_ids: Sequence[Sequence[int]],
    **kwargs: Any,
) -> list[float | None]:
    """`wrong` and `right` are each the reward of an empty completion, and of one of `max_len` tokens."""

    def scaled(correct: float, length: int) -> float:
        short, long = right if correct else wrong
        return long + (short - long) * (1 + math.cos(math.pi * min(length / max_len, 1))) / 2

    pairs = zip(accuracy_reward(completions, solution), completion_ids, strict=True)
    return [None if correct is None else scaled(correct, len(ids)) for correct, ids in pairs]


def _rewards(verdicts: list[Verdict], log_extra: LogExtra | None) -> list[float | None]:
    if log_extra is not None:
        log_extra("gold_parsed", [verdict.expected for verdict in verdicts])
        log_extra("answer_parsed", [verdict.found for verdict in verdicts])
    return [None if verdict.correct is None else float(verdict.correct) for verdict in verdicts]
