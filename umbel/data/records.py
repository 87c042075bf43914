"""Rows from JSON: an object on each line, a list of objects, or an object around one such list."""

import json
import re
from collections.abc import Iterator
from typing import Any

from umbel.data.columns import Columns, Row
from umbel.data.prompts import is_conversation

DEEPEST = 100  # levels of nesting
_START = re.compile(r"[^\s\ufeff]")  # files that were joined end to end have a byte-order mark at each seam


def json_rows(text: str, columns: Columns) -> Iterator[tuple[str, Row]]:
    """The content decides the layout, since `.json` and `.jsonl` are each used for all of them."""
    placed = list(_values(text))
    if len(placed) == 1 and (items := _list_of_rows(placed[0][1], columns)) is not None:
        placed = [(f"item {number} of the list", item) for number, item in enumerate(items, start=1)]
    for place, value in placed:
        if not isinstance(value, dict):
            raise ValueError(f"""{place}: {value!r:.80} is not a row. Write an object, such as {{"prompt": "…"}}.""")
        yield place, value


def _values(text: str) -> Iterator[tuple[str, Any]]:
    line, start, end = 1, 0, 0
    while found := _START.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
            if "\n" + " " * DEEPEST in json.dumps(value, indent=1):  # each level indents by one
                raise RecursionError
        except RecursionError as error:
            raise ValueError(f"line {line}: What starts here is over {DEEPEST} levels deep. Flatten it.") from error
        except json.JSONDecodeError as error:
            raise ValueError(f"line {line}: What starts here is not valid JSON. Mend this: {error}.") from error
        yield f"line {line}", value


def _list_of_rows(value: Any, columns: Columns) -> list[Any] | None:
    """None if the file's only value is itself a row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    nested = {key: each for key, each in value.items() if isinstance(each, dict | list) and not is_conversation(each)}
    lists = [each for each in nested.values() if isinstance(each, list) and all(isinstance(i, dict) for i in each)]
    is_row = any(map(columns.knows, value.keys() - nested.keys())) or (not lists and len(nested) < len(value))
    if is_row and not any(columns.knows(key) for each in lists for item in each for key in item):
        return None
    if is_row or len(lists) != 1:
        shape = f"one object of columns, splits or numbered rows, {list(value)!r:.80}"
        raise ValueError(f"as a whole: It is {shape}. Save a list of rows, as with pandas' `orient='records'`.")
    return lists[0]
