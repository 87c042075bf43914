"""The limits that apply to episodes."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

History: TypeAlias = Literal["auto", "append", "template"]


@dataclass(frozen=True)
class Rules:
    """The limits for episodes, which come from the config. None means no limit, except for the two concurrencies.

    Attributes:
        context: The model's context length.
        episode_tokens: The maximum number of tokens after the first prompt, including tool results.
        turn_tokens: The maximum number of tokens in one reply.
        result_tokens: The value of `max_tool_result_length`.
        iterations: The value of `max_tool_calling_iterations`.
        history: The value of `episode_history`.
        timeout: The value of `tool_timeout`.
        concurrency: The value of `tool_concurrency`. None selects the default of `Caller`.
        harness_concurrency: How many harnesses may run at once. None means as many as the open-file limit allows.
        image_pixels: The maximum number of pixels in an image.
    """

    context: int | None
    episode_tokens: int | None
    turn_tokens: int | None
    result_tokens: int | None
    iterations: int | None
    history: History
    timeout: float | None
    concurrency: int | None
    harness_concurrency: int | None
    image_pixels: int


def min_limit(*limits: int | None) -> int:
    """Return the smallest of the limits that are not None."""
    return min(limit for limit in limits if limit is not None)
