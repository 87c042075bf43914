"""Rewards for the form of a completion, regardless of its content: its tags, length and repetitions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from umbel.rewards.text import Reply, text_with_reasoning


def think_format_reward(completions: Sequence[Reply], **kwargs: Any) -> list[float]:
    """Return 1 for each completion that starts with its only `<think>` tag and later closes it, and 0 otherwise.

    The opening tag may also be at the end of the prompt.
    """
    prompts = kwargs.get("prompts") or [None] * len(completions)
    openings = ("<think>" if isinstance(each, str) and each.rstrip().endswith("<think>") else "" for each in prompts)
    texts = map(str.__add__, openings, map(text_with_reasoning, completions))
    return [float(text.startswith("<think>") and text.count("<think>") == 1 and "</think>" in text) for text in texts]


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> Callable[..., list[float]]:
    """Return a reward function that penalizes completions near the length limit.

    The reward falls linearly from 0 to −1 over the last `soft_punish_cache` tokens before `max_completion_len`.
    """
    if soft_punish_cache < 0:
        raise ValueError(f"`soft_punish_cache` is {soft_punish_cache}, but must be 0 or more.")
    return configured(soft_overlong_punishment_reward, max_completion_len, soft_punish_cache)


def get_repetition_penalty_reward(ngram_size: int = 3, max_penalty: float = -1.0) -> Callable[..., list[float]]:
    """Return a reward function that gives `max_penalty` times the fraction of repeated token n-grams."""
    if ngram_size < 1:
        raise ValueError(f"`ngram_size` is {ngram_size}, but must be at least 1.")
    if max_penalty > 0:
        raise ValueError(f"`max_penalty` is {max_penalty}, which would reward repetition. It must be 0 or less.")
    return configured(repetition_penalty_reward, ngram_size, max_penalty)


def configured(function: Callable[..., Any], *settings: Any) -> Callable[..., Any]:
    """Bind the first arguments of `function` and keep its name. Unlike a closure, the result can be pickled."""
    made: Any = partial(function, *settings)
    made.__name__ = function.__name__
    return made


def soft_overlong_punishment_reward(
    limit: int, ramp: int, /, completion_ids: Sequence[Sequence[int]], **kwargs: Any
) -> list[float]:
    excesses = (len(ids) - (limit - ramp) for ids in completion_ids)
    return [0.0 if excess <= 0 else -1.0 if excess > ramp else -excess / ramp for excess in excesses]


def repetition_penalty_reward(
    size: int, max_penalty: float, /, completion_ids: Sequence[Sequence[int]], **kwargs: Any
) -> list[float]:
    def penalty(ids: Sequence[int]) -> float:
        ngrams = [tuple(ids[start : start + size]) for start in range(len(ids) - size + 1)]
        repeats = len(ngrams) - len(set(ngrams))
        return max_penalty * repeats / len(ngrams) if repeats else 0.0

    return list(map(penalty, completion_ids))
