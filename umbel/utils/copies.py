"""Copying values for user code, so that its modifications affect nothing else."""

import copy
import pickle
from typing import Any

from PIL import Image


def own_copy(value: Any) -> Any:
    """Return a deep copy. Images are shared because they are large, as are uncopyable objects such as connections."""
    if isinstance(value, Image.Image):
        return value
    if type(value) is list and set(map(type, value)) <= {int, float, str}:  # a fast path for long lists of token ids
        return value.copy()
    if type(value) is list:
        return list(map(own_copy, value))
    if type(value) is dict:
        return {key: own_copy(each) for key, each in value.items()}
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError, pickle.PicklingError):
        return value


def are_equal(first: Any, second: Any) -> bool:
    """Return whether a value still equals its `own_copy`. An object that does not define equality counts as equal."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(are_equal(each, second[key]) for key, each in first.items())
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(are_equal, first, second))
    if hasattr(first, "tolist"):
        return repr(first.tolist()) == repr(second.tolist())  # so that NaN equals itself
    return type(first).__eq__ is object.__eq__ or (first == second) is not False
