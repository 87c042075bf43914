"""Weighted mixtures of the datasets that one column of a training set tells apart."""

import math
from collections import defaultdict
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from umbel.data.rows import all_rows
from umbel.utils.seeds import derive_seed


def label_of(row: Any, index: int, column: str, option: str) -> str:
    """Return a row's value in `column` as text. `option` is the name of the option that names the column."""
    value = row.get(column) if isinstance(row, Mapping) else None
    if not isinstance(value, str | Real | np.bool_) or value != value:
        raise ValueError(
            f"`{option}` is {column!r}, but row {index} has no text or number in that column. Give every row a value, "
            f"or name another of its columns: {list(row) if isinstance(row, Mapping) else []}."
        )
    return str(value)


def rows_by_label(dataset: Any, column: str, option: str) -> dict[str, list[int]]:
    """Return the indices of the rows that have each value in `column`."""
    is_columnar = column in (getattr(dataset, "column_names", None) or ()) and dataset.format["type"] is None
    indices = defaultdict(list)
    for index, row in enumerate(dataset.select_columns(column) if is_columnar else all_rows(dataset)):
        indices[label_of(row, index, column, option)].append(index)
    return dict(indices)


class MixtureOrder:
    """The order of the rows in each epoch of a weighted mixture.

    An epoch has as many rows as the whole training set, and the datasets take turns in proportion to their weights.
    Each dataset goes through all of its rows before it repeats one, even if that takes several epochs.

    Args:
        indices: The rows of each dataset.
        seed: The seed for shuffling each pass over a dataset. None keeps the rows in order.
    """

    def __init__(self, indices: Mapping[str, list[int]], weights: Mapping[Any, float], seed: int | None) -> None:
        weights = {str(name): weight for name, weight in weights.items()}
        for name in weights.keys() - indices.keys():
            raise ValueError(
                f"`mixture_weights` names {name!r}, but the rows belong only to {sorted(indices)}. Correct it."
            )
        if missing := sorted(indices.keys() - weights.keys()):
            raise ValueError(f"`mixture_weights` has no weight for {missing}. Add one, or 0 to leave those rows out.")
        self._indices, self._seed = indices, seed
        self._shares = {name: weights[name] / sum(weights.values()) for name in sorted(weights) if weights[name]}

    def __call__(self, epoch: int) -> list[int]:
        length, margin = sum(map(len, self._indices.values())), len(self._shares)
        first, times, rows = epoch * length, [], []
        for name, share in self._shares.items():
            start = max(math.floor(share * epoch * length) - margin, 0)
            stop = math.ceil(share * (epoch + 1) * length) + margin
            times.append((np.arange(start, stop) + 0.5) / share)
            rows.append(self._draws(name, start, stop))
            first -= start
        return np.concatenate(rows)[np.concatenate(times).argsort(kind="stable")][first : first + length].tolist()

    def _draws(self, name: str, start: int, stop: int) -> NDArray[np.int64]:
        """Return a slice of the endless sequence of passes over one dataset."""
        rows = np.array(self._indices[name])
        passes = [
            rows
            if self._seed is None
            else np.random.default_rng(derive_seed(self._seed, name, number)).permutation(rows)
            for number in range(start // len(rows), -(-stop // len(rows)))
        ]
        return np.concatenate(passes)[start % len(rows) :][: stop - start]
