"""Rows from JSON: an object on each line, a list of objects, or an object around one such list."""

import json
import re
from collections.abc import Iterator
from typing import Any

from umbel.data.columns import Row

# Files that were joined end to end have a byte-order mark at each seam.
_GAP = re.compile(r"[\s\ufeff]*")


def json_rows(text: str) -> Iterator[tuple[str, Row]]:
    """The content decides the layout, since `.json` and `.jsonl` are each used for all of them."""
    placed = list(_values(text))
    if len(placed) == 1 and (items := _list_of_rows(placed[0][1])) is not None:
        placed = [(f"item {number} of the list", item) for number, item in enumerate(items, start=1)]
    for place, value in placed:
        if not isinstance(value, dict):
            raise ValueError(f"""{place}: {value!r:.80} is not a row. Write an object, such as {{"prompt": "…"}}.""")
        yield place, value


def _values(text: str) -> Iterator[tuple[str, Any]]:
    decoder = json.JSONDecoder()
    line, start, end = 1, 0, 0
    while (following := _GAP.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, start = line + text.count("\n", start, following), following
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise ValueError(
                f"line {line}: What starts here is not valid JSON. Mend it at line {error.lineno}, column "
                f"{error.colno}: {error.msg.removesuffix(' at')}."
            ) from error
        yield f"line {line}", value


def _list_of_rows(value: Any) -> list[Any] | None:
    if isinstance(value, dict) and len(value) == 1:
        (inner,) = value.values()
        # A file's only row may be just a prompt, which is a list of messages.
        is_wrapper = isinstance(inner, list) and all(isinstance(item, dict) and "role" not in item for item in inner)
        return inner if is_wrapper else None
    return value if isinstance(value, list) else None
