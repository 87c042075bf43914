"""Reading rows from JSON: one object per line, a list of objects, or an object that wraps one such list."""

import json
import re
from collections.abc import Callable
from typing import Any

from umbel.data.columns import Columns, Row
from umbel.data.messages import CONTENT_KEYS

_START = re.compile(r"[^\s\ufeff]")  # concatenated files have a byte-order mark at each join
# JSON reads the first letter of these LaTeX commands as a control character, unless their backslash is doubled.
_LATEX = re.compile(
    r"\\(?<!\\\\)(?:(?:boxed|begin|binom|bar|text|textbf|tilde)\{|(?:t?frac|beta|bmod|forall|times|theta|triangle"
    r"|nabla|right|rightarrow|rangle|rho)(?![A-Za-z]))"
)
_BACKSLASHES = "Write each backslash twice, as in \\\\frac."
# A list or an object under one of these names is a cell of a row, and not a container of rows.
_NESTED_CELLS = {"input_ids", "preferred_output", "history"}


def json_rows(text: str, columns: Columns, is_lines: bool) -> tuple[list[Row], Callable[[int], str]]:
    """Return the rows, and a function that maps a row's index to its location in the file.

    The content decides the layout, because `.json` and `.jsonl` are each used for all layouts. `is_lines` says that
    the suffix is `.jsonl`, which matters only for a single object that could be either a row or a container of rows.
    """

    def line_at(offset: int) -> str:
        return f"line {text.count(chr(10), 0, offset) + 1}"

    if latex := _LATEX.search(text):
        raise ValueError(f"{line_at(latex.start())}: JSON reads {latex[0]} as a control character. {_BACKSLASHES}")
    values, starts, end, decode = [], [], 0, json.JSONDecoder().raw_decode
    while found := _START.search(text, end):
        try:
            value, end = decode(text, start := found.start())
        except (json.JSONDecodeError, RecursionError) as error:
            cause = "nested too deeply" if isinstance(error, RecursionError) else f"not valid JSON ({error})"
            remedy = _BACKSLASHES if "escape" in cause else "Correct it."
            raise ValueError(f"{line_at(start)}: The value here is {cause}. {remedy}") from error
        values.append(value)
        starts.append(start)
    items = _list_of_rows(values[0], columns, is_lines) if len(values) == 1 else None

    def location(index: int) -> str:
        return line_at(starts[index]) if items is None else f"item {index + 1} of the list"

    for index, row in enumerate(rows := values if items is None else items):
        if not isinstance(row, dict):
            raise ValueError(f'{location(index)}: {row!r:.80} is not a row. Write an object, as in {{"prompt": "…"}}.')
    return rows, location


def _list_of_rows(value: Any, columns: Columns, is_lines: bool) -> list[Any] | None:
    """Return the rows inside a file's only JSON value, or None if that value is itself a row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    row_cells = {key for key, each in value.items() if _is_chat(each) or key in _NESTED_CELLS}
    scalars = {key for key, each in value.items() if not isinstance(each, dict | list)}
    lists = [each for key, each in value.items() if key not in row_cells and isinstance(each, list)]
    lists = [each for each in lists if set(map(type, each)) == {dict}]
    is_row = bool(row_cells - scalars) or any(map(columns.knows, scalars)) or (bool(scalars) and not lists)
    if is_row and (is_lines or not any(columns.knows(key) for each in lists for item in each for key in item)):
        return None
    if is_row or len(lists) != 1:
        shape = f"one object of columns, splits or numbered rows, {list(value)!r:.80}"
        raise ValueError(f"as a whole: It is {shape}. Save a list of rows, as with pandas' `orient='records'`.")
    return lists[0]


def _is_chat(cell: Any) -> bool:
    first = cell[0] if isinstance(cell, list) and cell else cell
    return isinstance(first, dict) and bool(first.keys() & {"role", "from"}) and bool(first.keys() & CONTENT_KEYS)
