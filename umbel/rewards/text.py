"""The text of a completion, in either of the forms in which reward functions get it."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

Reply: TypeAlias = str | Sequence[Mapping[str, str]]


def text_of(completion: Reply) -> str:
    return completion if isinstance(completion, str) else completion[0]["content"]
