"""Many token sequences as one tree, in which every shared start stands once."""

from collections.abc import Sequence
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Integers: TypeAlias = NDArray[np.int64]


class Node(NamedTuple):
    """Tokens that the same sequences go on from. A root's `parent` is -1."""

    parent: int
    span: range


class Run(NamedTuple):
    """The tokens that one sequence adds to those before it in the row, and the places of all its tokens."""

    span: range
    places: Integers

    @property
    def depth(self) -> int:
        """How many tokens it continues."""
        return len(self.places) - len(self.span)


class PrefixTree:
    """The tree's tokens lie in one row, depth first. So a token is seen by those from itself to its subtree's end.

    In sorted order, a sequence shares with all before it just what it shares with its neighbour. The row is
    therefore each sorted sequence's remainder, and no step here looks at a single token.

    A negative id is the key of an image. Sequences share an image whole or not at all, so its tokens lie together.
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
        """Of each token in its own sequences."""
        return np.concatenate([np.arange(run.depth, len(run.places)) for run in self.runs])

    @cached_property
    def ends(self) -> Integers:
        """For each token, the place after its last descendant."""
        ends = np.empty(len(self), dtype=np.int64)
        for run in self.runs:
            ends[run.places] = run.span.stop
        return ends

    @cached_property
    def lasts(self) -> Integers:
        """For each token, the last place of the image that it is in, or else its own."""
        return image_ends(self.ids, self.positions)

    @cached_property
    def places(self) -> list[Integers]:
        """For each sequence as it was given, where its tokens stand in the row."""
        return [self._all_runs[rank].places for rank in np.argsort(self._order)]

    @cached_property
    def runs(self) -> list[Run]:
        """They cover the row, in order."""
        return [run for run in self._all_runs if run.span]

    @cached_property
    def nodes(self) -> list[Node]:
        """They cover the row, in order, and are cut wherever a sequence branches off or ends."""
        before = np.arange(-1, len(self) - 1)
        for run in self.runs:
            before[run.span.start] = run.places[run.depth - 1] if run.depth else -1
        firsts = [run.span.start for run in self.runs]
        cuts = np.unique(np.concatenate([firsts, before[firsts] + 1, [len(self)]]))
        parents = np.searchsorted(cuts, before[cuts[:-1]], side="right") - 1
        return [
            Node(parent, range(*span)) for parent, span in zip(parents.tolist(), pairwise(cuts.tolist()), strict=True)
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
    """For each token of a row, the last place of its unbroken run of image tokens, or else its own."""
    goes_on = (keys[:-1] < 0) & (keys[1:] == keys[:-1]) & (np.diff(positions) == 1)
    ends = np.flatnonzero(~np.append(goes_on, False))
    return ends[np.searchsorted(ends, np.arange(len(keys)))]


def shared_length(first: Integers, second: Integers) -> int:
    """How many tokens both begin with."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length
