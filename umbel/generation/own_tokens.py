"""One layer's keys and values for the tokens that each row has sampled, and the products with them."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

_CPU_GROWTH_TOKENS = 16
_FEW_QUERIES = 4


class OwnTokens:
    """In fp32. A call with fewer rows than there are is about the first ones.

    A key head has few queries, and a CPU's matrix product spends most of its time rearranging the other operand for
    them. So there, each product is a weighted sum of the rows of a table, which is read as it lies. The keys' table
    has a column for each token, and is therefore kept little longer than it is full.

    Args:
        key: An example of this layer's, `[any, key heads, any, width]`, as is `value`.
    """

    def __init__(self, key: Tensor, value: Tensor, rows: int, capacity: int) -> None:
        self._is_on_cpu = key.device.type == "cpu"
        room = 0 if self._is_on_cpu else capacity
        self._keys = key.new_empty(rows, key.size(1), key.size(3), room, dtype=torch.float32)
        self._values = value.new_empty(rows, value.size(1), capacity, value.size(3), dtype=torch.float32)
        self.length = 0

    def append(self, key: Tensor, value: Tensor) -> None:
        """Each is `[rows, key heads, 1, width]`."""
        rows = len(key)
        if self.length == self._keys.size(-1):
            self._keys = F.pad(self._keys[:rows], (0, _CPU_GROWTH_TOKENS))
        self._keys[:rows, :, :, self.length] = key[:, :, 0]
        self._values[:rows, :, self.length] = value[:, :, 0]
        self.length += 1

    def scores(self, queries: Tensor, start: int) -> Tensor:
        """Of `[rows, key heads, queries, width]`, with the keys from `start` on."""
        if self._sums_rows(queries) and not start:
            return _weighted_rows(queries, self._keys, 0)[..., : self.length]
        return queries @ self._keys[: len(queries), :, :, start : self.length]

    def mix(self, weights: Tensor) -> Tensor:
        """The last values, by `[rows, key heads, queries, tokens]`."""
        start = self.length - weights.size(-1)
        if self._sums_rows(weights):
            return _weighted_rows(weights, self._values, start)
        return weights @ self._values[: len(weights), :, start : self.length]

    def move(self, targets: Tensor, sources: Tensor) -> None:
        self._keys[targets, :, :, : self.length] = self._keys[sources, :, :, : self.length]
        self._values[targets, :, : self.length] = self._values[sources, :, : self.length]

    def _sums_rows(self, left: Tensor) -> bool:
        return self._is_on_cpu and left.size(2) <= _FEW_QUERIES


def _weighted_rows(weights: Tensor, tables: Tensor, start: int) -> Tensor:
    """`weights @ tables[: len(weights), :, start : start + weights.size(-1)]`."""
    places = _places(weights.shape, tables.size(2), start)
    sums = F.embedding_bag(places, tables.flatten(0, 2), mode="sum", per_sample_weights=weights.flatten(0, 2))
    return sums.unflatten(0, weights.shape[:3])


@lru_cache(maxsize=4)  # a step's layers all ask for the same few
def _places(shape: torch.Size, table_rows: int, start: int) -> Tensor:
    rows, heads, queries, count = shape
    firsts = torch.arange(rows * heads).repeat_interleave(queries) * table_rows + start
    return firsts.unsqueeze(-1) + torch.arange(count)
