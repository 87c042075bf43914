"""Displaying text from a model or a dataset safely, so that it cannot control the terminal or reorder a line."""

import json
import re
from collections.abc import Sequence
from typing import Any, TypeVar

Item = TypeVar("Item")

# Control characters other than tab and newline, line separators, bidirectional controls and lone surrogates.
_INVISIBLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def visible(text: str) -> str:
    """Replace the characters that would move the cursor or reorder a line with JSON-style escapes."""
    return _INVISIBLE.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def as_text(value: Any) -> str:
    """Return a string with its control characters escaped, or any other JSON value serialized in the same way."""
    return visible(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))


def as_number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table with left-aligned columns. A row may have fewer cells than the first one."""
    widths = [max(len(row[column]) for row in rows if column < len(row)) for column in range(len(rows[0]))]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def shorten(text: str, limit: int) -> str:
    """Shorten text by removing its middle, because a prompt's question and a completion's answer are at the end."""
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"


def both_ends(items: Sequence[Item], limit: int) -> list[Item]:
    """Return at most `limit` items, dropping those in the middle."""
    half = limit // 2
    return list(items) if len(items) <= limit else [*items[:half], *items[-half:]]
