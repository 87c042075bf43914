"""Copies for users' code, so that its edits reach nothing else."""

import copy
import pickle
from typing import Any

from PIL import Image


def own_copy(value: Any) -> Any:
    """A deep copy. What cannot be copied, such as a connection, is shared, and so are images, which are large."""
    if isinstance(value, Image.Image):
        return value
    if type(value) is list and set(map(type, value)) <= {int, float, str}:  # token ids, which are many
        return value.copy()
    if type(value) is list:
        return list(map(own_copy, value))
    if type(value) is dict:
        return {key: own_copy(each) for key, each in value.items()}
    try:
        return copy.deepcopy(value)
    except (TypeError, RuntimeError, pickle.PicklingError):
        return value
