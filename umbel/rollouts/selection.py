"""Adaptive prompt selection, which skips most of the rows whose groups have had zero variance."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_DECAY = 0.8  # This applies at each new group, so an estimate reflects about the last five groups.
_PRIOR = 0.1  # This pseudo-count of value 1 keeps a single unlucky group from excluding a row.
_MIN_CHANCE = 0.05
_MAX_KEYS = 2**22


class Selection:
    """For each row or difficulty bucket, an estimate of how useful its groups are for training.

    A group's value is the share of its completions that earned less than its best one. It is 0 for a zero-variance
    group, and higher for a single success than for a single failure.

    Args:
        state: The result of `state_dict`, to resume from.
    """

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        state = state or {}
        self._keys = np.array(state.get("keys", ()), np.int64)
        self._counts = np.array(state.get("counts", ()), np.float32).reshape(-1, 2)  # the summed values, and the groups
        self._indices = {key: index for index, key in enumerate(self._keys.tolist())}
        self._best: float | None = None

    def __len__(self) -> int:
        return len(self._indices)

    def chance(self, key: int) -> float:
        """Return the probability with which to use a row. It is 1 for an unseen row, and for the most useful one."""
        if key not in self._indices:
            return 1.0
        if self._best is None:
            self._best = float(_estimate(self._counts[: len(self)]).max())
        return max(float(_estimate(self._counts[self._indices[key]])) / self._best, _MIN_CHANCE)

    def record(self, key: int, rewards: Sequence[float]) -> None:
        """Update the estimate for `key` with a group's rewards."""
        if key not in self._indices:
            if (index := len(self)) == _MAX_KEYS:
                return
            if index == len(self._keys):
                self._keys = np.resize(self._keys, 2 * index + 1)
                self._counts = np.resize(self._counts, (2 * index + 1, 2))
            self._indices[key], self._keys[index], self._counts[index] = index, key, 0
        counts = self._counts[self._indices[key]]
        counts[:], self._best = counts * _DECAY + (np.less(rewards, max(rewards)).mean(), 1), None

    def state_dict(self) -> dict[str, Any]:
        return {"keys": self._keys[: len(self)].copy(), "counts": self._counts[: len(self)].copy()}


def _estimate(counts: Any) -> Any:
    return (counts[..., 0] + _PRIOR) / (counts[..., 1] + _PRIOR)
