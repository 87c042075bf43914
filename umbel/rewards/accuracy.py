"""Rewards for the correct answer to a math problem. They read the reference answer from the `solution` column."""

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
    r"""Return 1 for each completion whose `\boxed{}` answer equals the solution, and 0 otherwise.

    The reward is None if no answer can be parsed from the solution.
    """
    verdicts = [check_answer(*pair) for pair in zip(map(text_of, completions), solution, strict=True)]
    return _rewards(verdicts, log_extra)


def reasoning_accuracy_reward(
    completions: Sequence[Reply],
    solution: Sequence[str],
    reasoning_delimiters: Sequence[str] | None = None,
    log_extra: LogExtra | None = None,
    **kwargs: Any,
) -> list[float | None]:
    """Return the `accuracy_reward` of the text after the reasoning, or 0 if the reasoning never ends.

    The reasoning ends at one of `reasoning_delimiters`, which is `</think>` by default.
    """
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
    """Return a reward function that favors short correct answers and long wrong ones.

    The reward follows half a cosine period as the completion grows to `max_len` tokens.
    """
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
    """Compute the cosine-scaled reward. `wrong` and `right` each hold the rewards at 0 and at `max_len` tokens."""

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
