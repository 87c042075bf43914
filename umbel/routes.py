"""The experts that a sampler chose for each token, which routing replay makes the trainer use too."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import ArrayLike, NDArray

from umbel.tree import Integers, shared_length

_BLOCK_TOKENS = 1024
_BLOCKS: WeakValueDictionary[tuple[Any, ...], NDArray[Any]] = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class Routes:
    """The experts of each token of one request, from the first token of its prompt onward.

    A route depends on every earlier token. The record therefore holds its own tokens, and applies to a sequence only as
    far as that sequence begins with them, even if it has been truncated or edited since.

    Attributes:
        keys: The tokens, with each image token replaced by its span's key.
        blocks: Consecutive arrays of shape `[tokens, MoE layers, experts per token]`.
    """

    keys: Integers
    blocks: Sequence[NDArray[Any]]

    @classmethod
    def of(cls, keys: ArrayLike, experts: NDArray[Any], prompt_length: int) -> "Routes":
        """Make the record for the first `len(experts)` of `keys`.

        Equal blocks are stored once, so a group's samples share the prompt's blocks, and an episode's turns share those
        of their history.
        """
        bounds = sorted({*range(0, len(experts), _BLOCK_TOKENS), min(prompt_length, len(experts)), len(experts)})
        blocks = [_shared(experts[start:stop].copy()) for start, stop in pairwise(bounds)]
        return cls(np.array(keys, dtype=np.int64)[: len(experts)], blocks)

    def between(self, start: int, stop: int) -> Iterator[NDArray[Any]]:
        for block in self.blocks:
            if len(part := block[max(start, 0) : max(stop, 0)]):
                yield part
            start, stop = start - len(block), stop - len(block)


def experts_along(records: Iterable[Routes], keys: Integers, start: int = 0) -> NDArray[Any] | None:
    """Return the experts of `keys[start:]` as far as they are recorded, or None if there are none.

    If several records cover a token, the earliest is used, because its forward pass sampled the next token.
    """
    parts: list[NDArray[Any]] = []
    for record in records:
        if (stop := shared_length(record.keys, keys)) > start:
            parts += record.between(start, stop)
            start = stop
    return np.concatenate(parts) if parts else None


def merged(records: Iterable[Routes], keys: Integers, prompt_length: int) -> tuple[Routes, ...]:
    """Merge the parts of `records` that apply to `keys` into one record, or into none if no part applies."""
    experts = experts_along(records, keys)
    return () if experts is None else (Routes.of(keys, experts, prompt_length),)


def _shared(block: NDArray[Any]) -> NDArray[Any]:
    return _BLOCKS.setdefault((block.shape, block.dtype, hashlib.sha256(block.data).digest()), block)
