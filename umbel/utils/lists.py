"""Lists from loosely typed values. The report and the reward workers use this, so it must not import torch."""

from typing import Any


def as_list(value: Any) -> list[Any]:
    """Return an argument that may be None, one item or several items as a list."""
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]
