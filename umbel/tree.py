"""A prefix tree over token sequences, which stores each shared prefix once."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Integers: TypeAlias = NDArray[np.int64]


class Node(NamedTuple):
    """A span of the flattened tree without a branch inside it. `parent` is a node index, or -1 for a root."""

    parent: int
    span: range


class Run(NamedTuple):
    """The part of the flattened tree that one sequence contributes.

    Attributes:
        span: The indices of the tokens that the sequence does not share with any earlier sequence.
        places: The indices of all of the sequence's tokens, including its shared prefix.
    """

    span: range
    places: Integers

    @property
    def depth(self) -> int:
        """The length of the prefix that the sequence shares with earlier sequences."""
        return len(self.places) - len(self.span)


class PrefixTree:
    """A prefix tree whose tokens are flattened into one row in depth-first order.

    In this order, a token is visible to every token from itself to the end of its subtree. A "place" is an index into
    the row, and a "position" is a token's index within its own sequence.

    After sorting, the longest prefix that a sequence shares with any earlier sequence is the one that it shares with
    its predecessor. The row is therefore the concatenation of each sorted sequence's unshared suffix, and building it
    needs no Python loop over tokens.

    A negative id is the key of an image. Sequences share an image completely or not at all, so its tokens are
    contiguous in the row.
    """

    def __init__(self, sequences: Sequence[ArrayLike]) -> None:
        arrays = [np.asarray(sequence, dtype=np.int64) for sequence in sequences]
        self._order = sorted(range(len(arrays)), key=lambda number: arrays[number].astype(">i8").tobytes())
        self._sorted = [arrays[number] for number in self._order]
        self._depths = [0, *(shared_length(*neighbours) for neighbours in pairwise(self._sorted))]

    def __len__(self) -> int:
        return sum(map(len, self._sorted)) - sum(self._depths)

    @cached_property
    def ids(self) -> Integers:
        return np.concatenate([ids[depth:] for ids, depth in zip(self._sorted, self._depths, strict=True)])

    @cached_property
    def positions(self) -> Integers:
        """The position of each token within the sequences that contain it."""
        return np.concatenate([np.arange(run.depth, len(run.places)) for run in self.runs])

    @cached_property
    def ends(self) -> Integers:
        """The index just after each token's last descendant."""
        ends = np.empty(len(self), dtype=np.int64)
        for run in self.runs:
            ends[run.places] = run.span.stop
        return ends

    @cached_property
    def lasts(self) -> Integers:
        """The index of the last token of the image that contains each token, or the token's own index for text."""
        return image_ends(self.ids, self.positions)

    @cached_property
    def places(self) -> list[Integers]:
        """The row indices of each sequence's tokens, in the order in which the sequences were given."""
        return [self._all_runs[rank].places for rank in np.argsort(self._order)]

    @cached_property
    def runs(self) -> list[Run]:
        """The non-empty runs, which cover the row in order."""
        return [run for run in self._all_runs if run.span]

    @cached_property
    def nodes(self) -> list[Node]:
        """The nodes, which cover the row in order. A new node starts wherever a sequence branches off or ends."""
        before = np.arange(-1, len(self) - 1)
        for run in self.runs:
            before[run.span.start] = run.places[run.depth - 1] if run.depth else -1
        firsts = [run.span.start for run in self.runs]
        boundaries = np.unique(np.concatenate([firsts, before[firsts] + 1, [len(self)]]))
        parents = np.searchsorted(boundaries, before[boundaries[:-1]], side="right") - 1
        return [
            Node(parent, range(*span))
            for parent, span in zip(parents.tolist(), pairwise(boundaries.tolist()), strict=True)
        ]

    @cached_property
    def _all_runs(self) -> list[Run]:
        runs, span, places = [], range(0), np.empty(0, dtype=np.int64)
        for ids, depth in zip(self._sorted, self._depths, strict=True):
            span = range(span.stop, span.stop + len(ids) - depth)
            places = np.concatenate([places[:depth], np.arange(span.start, span.stop)])
            runs.append(Run(span, places))
        return runs


def image_ends(keys: Integers, positions: Integers) -> Integers:
    """Return the last index of the contiguous image tokens around each token, or the token's own index for text."""
    continues = (keys[:-1] < 0) & (keys[1:] == keys[:-1]) & (np.diff(positions) == 1)
    ends = np.flatnonzero(~np.append(continues, False))
    return ends[np.searchsorted(ends, np.arange(len(keys)))]


def shared_length(first: Integers, second: Integers) -> int:
    """Return the length of the longest common prefix."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length
