"""Showing what a model or a data set wrote, without letting it act on the screen."""

import json
import re
from collections.abc import Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")

# Control characters but tab and newline, line separators, changes of writing direction, and lone surrogates.
_INVISIBLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Spell out the characters that would move a cursor or reorder a line, the way JSON does."""
    return _INVISIBLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def as_text(value: Any) -> str:
    """A string as it is, and any other JSON value as JSON."""
    return visible(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def as_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def shorten(text: str, limit: int) -> str:
    """Cut from the middle: a prompt's question and a completion's answer are both at the end."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"


def both_ends(items: Sequence[Item], limit: int) -> list[Item]:
    """At most `limit` of them, without the middle."""
    half = limit // 2
    return list(items) if len(items) <= limit else [*items[:half], *items[-half:]]
