"""Extracting the text of a completion, which reward functions receive as a string or as a list of messages."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

Reply: TypeAlias = str | Sequence[Mapping[str, Any]]


def text_of(completion: Reply) -> str:
    """Return the answer, without any reasoning that the tokenizer's response template has parsed out."""
    return completion if isinstance(completion, str) else _last_turn(completion).get("content") or ""


def text_with_reasoning(completion: Reply) -> str:
    """Return the answer after its reasoning in `<think>` tags. The tag is closed only if something follows it."""
    turn = {} if isinstance(completion, str) else _last_turn(completion)
    if (reasoning := turn.get("reasoning_content", turn.get("thinking"))) is None:
        return text_of(completion)
    closing = "</think>" if turn.get("content") or turn.get("tool_calls") else ""
    return f"<think>{reasoning}{closing}{text_of(completion)}"


def _last_turn(messages: Sequence[Mapping[str, Any]]) -> Mapping[str, Any]:
    return next((each for each in reversed(messages) if each.get("role", "assistant") == "assistant"), {})
