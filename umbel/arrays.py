"""Per-token values that are stored as compact arrays and that users read as tuples."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

View = TypeVar("View")

_WIDE = {np.int32: np.int64, np.float32: np.float64}


def as_array(values: Any, dtype: Any) -> NDArray[Any]:
    """Convert `values` to a 1-D array of `dtype`, or of twice its width if `dtype` would change a value.

    None becomes NaN. An array that already has the right dtype and shape is returned without a copy.
    """
    if isinstance(values, np.ndarray) and values.dtype == dtype and values.ndim == 1:
        return values
    if dtype is object:
        return np.array(list(values), dtype=object)
    if not isinstance(values, np.ndarray | list | tuple):
        values = values.tolist() if hasattr(values, "tolist") else list(values)
    wide = np.array(values, dtype=_WIDE.get(dtype, dtype))
    if wide.ndim != 1:
        raise ValueError(f"Values of shape {wide.shape} were given for one sequence. Give one value per token.")
    with np.errstate(over="ignore"):
        narrow = wide.astype(dtype)
    return narrow if np.array_equal(narrow, wide, equal_nan=True) else wide


def top_records(ids: Any, logprobs: Any) -> NDArray[Any]:
    """Combine two `[tokens, k]` tables into one record for each token, with the fields "ids" and "logprobs"."""
    tokens, count = np.shape(ids)
    records = np.empty(tokens, [("ids", np.int32, (count,)), ("logprobs", np.float32, (count,))])
    records["ids"], records["logprobs"] = ids, logprobs
    return records


def joined_top(parts: Sequence[tuple[NDArray[Any] | None, int]]) -> NDArray[Any] | None:
    """Concatenate the results of `top_records`, each given with its number of tokens. Return None if all are None.

    Missing entries get the log-probability -inf.
    """
    if not (count := max((top["ids"].shape[1] for top, _ in parts if top is not None), default=0)):
        return None
    shape, start = (sum(length for _, length in parts), count), 0
    records = top_records(np.zeros(shape, np.int32), -np.inf)
    for top, length in parts:
        for name in ("ids", "logprobs") if top is not None else ():
            records[name][start : start + length, : top["ids"].shape[1]] = top[name]  # type: ignore[index]
        start += length
    return records


class TupleView(Generic[View]):
    """A dataclass field that is read as a tuple, and stored as an array under the same name in `__dict__`."""

    def __init__(self, dtype: Any, *default: View) -> None:
        self._dtype, self._default = dtype, default
        # The last conversion is cached, so indexing in a loop is cheap and `dataclasses.replace` shares the array.
        self._last: tuple[Any, Any] = (None, None)

    def __set_name__(self, _owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: Any, _owner: type | None = None) -> View:
        if instance is None:  # `dataclass` reads the attribute on the class to get the default
            if not self._default:
                raise AttributeError(self._name)
            return self._default[0]
        array, last = vars(instance)[self._name], self._last
        if last[0] is not array:
            last = self._last = array, None if array is None else tuple(array.tolist())
        return last[1]

    def __set__(self, instance: Any, values: Any) -> None:
        array, view = self._last
        if values is None or values is not view:
            array = None if values is None else as_array(values, self._dtype)
        # Copy the caller's own array, because the caller may reuse it.
        vars(instance)[self._name] = array.copy() if array is values and array is not None else array
