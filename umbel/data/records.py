"""Rows from JSON: an object on each line, a list of objects, or an object around one such list."""

import json
import re
from collections.abc import Callable
from typing import Any

from umbel.data.cells import MAX_DEPTH
from umbel.data.columns import Columns, Row

_START = re.compile(r"[^\s\ufeff]")  # files that were joined end to end have a byte-order mark at each seam
# JSON reads the first letter of these LaTeX commands as a control character, unless their backslash is doubled.
_LATEX = re.compile(
    r"\\(?<!\\\\)(?:(?:boxed|begin|binom|bar|text|textbf|tilde)\{|(?:t?frac|beta|bmod|forall|times|theta|triangle"
    r"|nabla|right|rightarrow|rangle|rho)(?![A-Za-z]))"
)
_BACKSLASHES = "Write each backslash twice, as in \\\\frac."
_SAYING = {"content", "value", "tool_calls"}
# A list or an object under one of these names is a cell of a row.
_NESTED_CELLS = {"input_ids", "preferred_output", "history"}


def json_rows(text: str, columns: Columns, is_lines: bool) -> tuple[list[Row], Callable[[int], str]]:
    """Return the rows, and a function that gives the place of each in the file.

    The content decides the layout, since `.json` and `.jsonl` are each used for all of them. Whether the suffix
    `is_lines` matters only for a single object that could be either a row or a container of rows.
    """

    def line_at(offset: int) -> str:
        return f"line {text.count(chr(10), 0, offset) + 1}"

    if slip := _LATEX.search(text):
        raise ValueError(f"{line_at(slip.start())}: JSON reads {slip[0]} as a control character. {_BACKSLASHES}")
    values, starts = _values(text, line_at)
    items = _list_of_rows(values[0], columns, is_lines) if len(values) == 1 else None

    def place_of(number: int) -> str:
        return line_at(starts[number]) if items is None else f"item {number + 1} of the list"

    rows = values if items is None else items
    if set(map(type, rows)) - {dict}:
        number, value = next(each for each in enumerate(rows) if not isinstance(each[1], dict))
        raise ValueError(
            f"""{place_of(number)}: {value!r:.80} is not a row. Write an object, as in {{"prompt": "…"}}."""
        )
    return rows, place_of


def _values(text: str, line_at: Callable[[int], str]) -> tuple[list[Any], list[int]]:
    values, starts, end = [], [], 0
    decode, search = json.JSONDecoder().raw_decode, _START.search
    while found := search(text, end):
        try:
            value, end = decode(text, start := found.start())
        except RecursionError as error:
            raise ValueError(
                f"{line_at(start)}: What starts here is over {MAX_DEPTH} levels deep. Flatten it."
            ) from error
        except json.JSONDecodeError as error:
            remedy = _BACKSLASHES if "escape" in error.msg else "Correct it."
            raise ValueError(f"{line_at(start)}: What starts here is not valid JSON ({error}). {remedy}") from error
        values.append(value)
        starts.append(start)
    return values, starts


def _list_of_rows(value: Any, columns: Columns, is_lines: bool) -> list[Any] | None:
    """Return None if the file's only value is itself a row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    nested = {key: each for key, each in value.items() if isinstance(each, dict | list)}
    nested = {key: each for key, each in nested.items() if key not in _NESTED_CELLS and not _is_chat(each)}
    lists = [each for each in nested.values() if isinstance(each, list) and all(isinstance(i, dict) for i in each)]
    lists = list(filter(None, lists))
    others = value.keys() - nested.keys()
    is_row = any(map(columns.knows, others)) or any(isinstance(value[key], dict | list) for key in others)
    is_row = is_row or (not lists and bool(others))
    if is_row and (is_lines or not any(columns.knows(key) for each in lists for item in each for key in item)):
        return None
    if is_row or len(lists) != 1:
        shape = f"one object of columns, splits or numbered rows, {list(value)!r:.80}"
        raise ValueError(f"as a whole: It is {shape}. Save a list of rows, as with pandas' `orient='records'`.")
    return lists[0]


def _is_chat(cell: Any) -> bool:
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, dict) and bool(first.keys() & {"role", "from"}) and bool(first.keys() & _SAYING)
