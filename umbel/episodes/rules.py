"""The limits within which episodes run."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

History: TypeAlias = Literal["auto", "append", "template"]


@dataclass(frozen=True)
class Rules:
    """The config's options describe these. None is no limit.

    Attributes:
        context: The most tokens that the model reads.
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


def least(*limits: int | None) -> int:
    """Of those that are set."""
    return min(limit for limit in limits if limit is not None)
