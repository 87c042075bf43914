"""Rewards for a completion's form, whatever it says: its tags, its length and its repetitions."""

from collections.abc import Callable, Sequence
from typing import Any

from umbel.rewards.text import Reply, text_of


def think_format_reward(completions: Sequence[Reply], **kwargs: Any) -> list[float]:
    """1 if the completion opens with its only `<think>` and later closes it, or else 0."""
    return [
        float(text.startswith("<think>") and text.count("<think>") == 1 and "</think>" in text)
        for text in map(text_of, completions)
    ]


def get_soft_overlong_punishment(max_completion_len: int, soft_punish_cache: int) -> Callable[..., list[float]]:
    """A reward that falls from 0 to −1 over the last `soft_punish_cache` tokens before `max_completion_len`."""
    if soft_punish_cache < 0:
        raise ValueError(f"`soft_punish_cache` is {soft_punish_cache}, but must be 0 or more.")

    def punishment(length: int) -> float:
        excess = length - (max_completion_len - soft_punish_cache)
        if excess <= 0:
            return 0.0
        return -1.0 if excess > soft_punish_cache else -excess / soft_punish_cache

    def soft_overlong_punishment_reward(completion_ids: Sequence[Sequence[int]], **kwargs: Any) -> list[float]:
        return [punishment(len(ids)) for ids in completion_ids]

    return soft_overlong_punishment_reward


def get_repetition_penalty_reward(ngram_size: int = 3, max_penalty: float = -1.0) -> Callable[..., list[float]]:
    """A reward of `max_penalty` times the share of a completion's token n-grams that repeat an earlier one."""
    if ngram_size < 1:
        raise ValueError(f"`ngram_size` is {ngram_size}, but must be at least 1.")
    if max_penalty > 0:
        raise ValueError(f"`max_penalty` is {max_penalty}, which would reward repetition. It must be 0 or less.")

    def penalty(ids: Sequence[int]) -> float:
        ngrams = [tuple(ids[start : start + ngram_size]) for start in range(len(ids) - ngram_size + 1)]
        repeats = len(ngrams) - len(set(ngrams))
        return max_penalty * repeats / len(ngrams) if repeats else 0.0

    def repetition_penalty_reward(completion_ids: Sequence[Sequence[int]], **kwargs: Any) -> list[float]:
        return [penalty(ids) for ids in completion_ids]

    return repetition_penalty_reward
