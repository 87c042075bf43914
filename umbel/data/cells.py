"""Normalizing a row's cells to the same Python objects, whichever library or file format stored them."""

import ast
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

MAX_DEPTH = 100
MAX_SIZE = 2**27  # characters, or about 30 million tokens
_SIZE_OF_A_VALUE = 16
_SCALARS = {int, float, bool, type(None)}
_CONTAINER = re.compile(r"\s*[\[{]")


def size_fault(row: Any) -> str | None:
    """Return a phrase such as "is nested over 100 levels deep" if the row exceeds a size limit, or else None."""
    level, size = [row], 0
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for value in level:
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, dict | list | tuple):
                items = value.values() if isinstance(value, dict) else value
                size += _SIZE_OF_A_VALUE * len(items)
                if len(items) < _SIZE_OF_A_VALUE or not set(map(type, items)) <= _SCALARS:
                    inner += items
            if size > MAX_SIZE:
                return (
                    f"is larger than the limit of {MAX_SIZE:,} characters, where each item of a list or a dict counts "
                    f"as {_SIZE_OF_A_VALUE}. Split it into several rows."
                )
        if not (level := inner):
            return None
    return f"is nested over {MAX_DEPTH} levels deep. Flatten it."


def is_missing(cell: Any) -> bool:
    """Return whether the cell is None or NaN, which Arrow and pandas use for missing values."""
    return cell is None or (isinstance(cell, float) and cell != cell)


def is_blank(cell: Any) -> bool:
    """Return whether the cell is missing, an empty list, or an empty string as in a CSV file."""
    return is_missing(cell) or (isinstance(cell, str | list) and not cell)


def without_nulls(value: Any) -> Any:
    """Return a copy without the keys whose value is None, which Arrow adds to give all dicts the same keys."""
    if isinstance(value, str):
        return value
    if isinstance(value, list | tuple | np.ndarray):
        return list(map(without_nulls, value.tolist() if isinstance(value, np.ndarray) else value))
    if isinstance(value, dict | Mapping):
        return {key: without_nulls(part) for key, part in value.items() if part is not None}
    return value


def structured(cell: Any) -> Any:
    """Return the list or dict in a cell, which a table stores as JSON or as the Python literal that pandas writes."""
    if not isinstance(cell, str):
        return without_nulls(cell)
    for parse in (json.loads, ast.literal_eval) if _CONTAINER.match(cell) else ():
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return cell if size_fault(value := parse(cell)) else value
    return cell
