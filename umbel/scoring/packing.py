"""Cutting token pairs into forward passes of bounded size, and sharing them out between ranks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import numpy as np

from umbel.tree import Integers, PrefixTree
from umbel.types import TokenPair


@dataclass(frozen=True)
class Packer:
    """Packs pairs in order, keeping the completions of a prompt together where they fit. Results are indices.

    Attributes:
        shares_prompts: Whether a forward pass holds a prefix tree, or a padded row for each pair.
        solo_length: A longer pair gets a forward pass to itself.
    """

    shares_prompts: bool
    solo_length: int | None = None

    def suiting(self, other: "Packer") -> "Packer":
        """For passes that a second model must run too."""
        solo_length = min(filter(None, (self.solo_length, other.solo_length)), default=None)
        return Packer(self.shares_prompts and other.shares_prompts, solo_length)

    def pack(
        self, pairs: Sequence[TokenPair], budget: int, ranks: int = 1, enough: int | None = None
    ) -> list[list[list[int]]]:
        """For each rank, its forward passes. Only a single pair can exceed `budget` tokens.

        A pass takes on a further prompt only if it then has no more than `enough`.
        """
        return [
            list(self._passes(pairs, share, budget, min(enough or budget, budget)))
            for share in self._shares(pairs, ranks)
        ]

    def tokens(self, pairs: Sequence[TokenPair]) -> int:
        """At most how many tokens one forward pass over `pairs` holds."""
        return self._size(list(map(_joined, pairs)))

    def _size(self, sequences: list[Integers]) -> int:
        return len(PrefixTree(sequences)) if self.shares_prompts else len(sequences) * max(map(len, sequences))

    def _added_tokens(self, pairs: Sequence[TokenPair]) -> Iterator[int]:
        previous = None
        for pair in pairs:
            yield len(pair.completion) if self.shares_prompts and pair.prompt == previous else pair.length
            previous = pair.prompt

    def _shares(self, pairs: Sequence[TokenPair], ranks: int) -> list[list[int]]:
        """Consecutive runs with about equally many tokens."""
        costs = list(self._added_tokens(pairs))
        total = sum(costs)
        shares: list[list[int]] = [[] for _ in range(ranks)]
        for number, (cost, end) in enumerate(zip(costs, accumulate(costs), strict=True)):
            shares[min(int((end - cost / 2) * ranks / total), ranks - 1)].append(number)
        return shares

    def _passes(self, pairs: Sequence[TokenPair], numbers: list[int], budget: int, enough: int) -> Iterator[list[int]]:
        sequences = {number: _joined(pairs[number]) for number in numbers}

        def fits(candidate: list[int], limit: int) -> bool:
            chosen = [sequences[number] for number in candidate]
            too_long = self.solo_length is not None and max(map(len, chosen)) > self.solo_length
            return not too_long and (len(chosen) * max(map(len, chosen)) <= limit or self._size(chosen) <= limit)

        current: list[int] = []
        for _, members in groupby(numbers, key=lambda number: pairs[number].prompt):
            group = list(members)
            for unit in [group] if fits(group, budget) else [[number] for number in group]:
                if current and not fits(current + unit, budget if current[-1] in group else enough):
                    yield current
                    current = []
                current = current + unit
        if current:
            yield current


def _joined(pair: TokenPair) -> Integers:
    return np.array(pair.prompt + pair.completion, dtype=np.int64)
