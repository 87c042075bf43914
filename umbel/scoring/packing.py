"""Splitting sequences into packs of bounded size, and distributing them across ranks. A pack is one forward pass."""

import zlib
from bisect import bisect_left
from collections import abc
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import NamedTuple, TypeAlias

import numpy as np

from umbel.tree import PrefixTree, shared_length
from umbel.types import Sequence, joined_keys

Unit: TypeAlias = list[Sequence]  # sequences that must share a pack, regardless of their size
# A loss sees `[samples, tokens]` tables, which one long completion beside many short ones would make quadratic.
_MOST_CELLS = 2**24


class Size(NamedTuple):
    """The summary of a sequence that is needed to balance work across ranks. Equal prompts have equal keys."""

    prompt_key: int
    prompt: int
    completion: int

    @classmethod
    def of(cls, sequence: Sequence) -> "Size":
        return cls(_prompt_key(sequence), len(sequence.prompt), len(sequence.completion))


@dataclass(frozen=True)
class Packer:
    """A planner that packs sequences in order, and keeps the completions of one prompt together if they fit.

    Attributes:
        shares_prompts: Whether a pack is a prefix tree. Otherwise it has one padded row per sequence.
        solo_length: The length above which a sequence must be alone in its pack.
    """

    shares_prompts: bool
    solo_length: int | None = None

    def combined_with(self, other: "Packer") -> "Packer":
        """Return a packer whose packs suit both this packer's model and the model of `other`."""
        solo_length = min(filter(None, (self.solo_length, other.solo_length)), default=None)
        return Packer(self.shares_prompts and other.shares_prompts, solo_length)

    def share(self, units: abc.Sequence[Iterable[Size]], ranks: int) -> list[list[int]]:
        """Return contiguous unit indices for each rank, such that the ranks get about equally many tokens."""
        costs = list(self._added_tokens(units))
        total = sum(costs) or 1
        shares: list[list[int]] = [[] for _ in range(ranks)]
        for number, (cost, end) in enumerate(zip(costs, accumulate(costs), strict=True)):
            shares[min(int((end - cost / 2) * ranks / total), ranks - 1)].append(number)
        return shares

    def cut(self, units: abc.Sequence[Unit], budget: int, enough: int | None = None) -> list[list[int]]:
        """Split `units` into packs of at most `budget` tokens, and return each pack's unit indices.

        Only a pack with a single unit can exceed `budget`. If `enough` is set, another prompt is added to a pack only
        if the pack then has at most `enough` tokens.
        """
        if any(len(unit) > 1 and self._has_solo(unit) for unit in units):
            raise NotImplementedError(self._why_not_together())

        def sequences_of(numbers: list[int]) -> list[Sequence]:
            return [each for number in numbers for each in units[number]]

        passes: list[list[int]] = []
        last = _GrowingPack(self.shares_prompts)
        for _, members in groupby(range(len(units)), key=lambda number: _prompt_key(units[number][0])):
            group = list(members)
            whole = sequences_of(group)
            fits = not self._has_solo(whole) and _GrowingPack(self.shares_prompts).add(whole).is_within(budget)
            for part in [group] if fits else [[number] for number in group]:
                limit = budget if passes and passes[-1][-1] >= group[0] else min(enough or budget, budget)
                last.add(sequences := sequences_of(part))
                if passes and last.is_within(limit) and last.longest <= (self.solo_length or limit):
                    passes[-1] += part
                else:
                    passes.append(part)
                    last = _GrowingPack(self.shares_prompts).add(sequences)
        return passes

    def tokens(self, sequences: list[Sequence]) -> int:
        """Return an upper bound on the number of tokens in a forward pass over `sequences`."""
        return len(PrefixTree(list(map(joined_keys, sequences)))) if self.shares_prompts else _padded_tokens(sequences)

    def _has_solo(self, sequences: list[Sequence]) -> bool:
        return self.solo_length is not None and any(sequence.length > self.solo_length for sequence in sequences)

    def _why_not_together(self) -> str:
        if self.solo_length == 1:
            return (
                "This model must run one sequence at a time, so pairs and episodes of several sequences cannot train "
                "on it. Use another model, or for pairs `KTOTrainer`."
            )
        return (
            f"This model's results for a sequence of over {self.solo_length} tokens depend on what it is run with, so "
            "it needs a forward pass to itself. Keep units and episodes of several sequences shorter."
        )

    def _added_tokens(self, units: abc.Sequence[Iterable[Size]]) -> Iterator[int]:
        previous = None
        for unit in units:
            added = 0
            for key, prompt, completion in unit:
                added += completion + (0 if self.shares_prompts and key == previous else prompt)
                previous = key
            yield added


class _GrowingPack:
    """The size of a pack to which sequences are added. Each addition takes time only for the new tokens."""

    def __init__(self, shares_prompts: bool) -> None:
        self._shares_prompts, self._sorted = shares_prompts, list[bytes]()
        self._rows = self._tree_tokens = self._longest_completion = self.longest = 0

    def add(self, sequences: list[Sequence]) -> "_GrowingPack":
        for sequence in sequences:
            self._rows, self.longest = self._rows + 1, max(self.longest, sequence.length)
            self._longest_completion = max(self._longest_completion, len(sequence.completion))
            if self._shares_prompts:
                # In sorted order, a sequence shares its longest prefix with one of its two neighbours.
                place = bisect_left(self._sorted, data := (keys := joined_keys(sequence)).tobytes())
                neighbours = (np.frombuffer(each, np.int64) for each in self._sorted[max(place - 1, 0) : place + 1])
                self._tree_tokens += len(keys) - max((shared_length(keys, each) for each in neighbours), default=0)
                self._sorted.insert(place, data)
        return self

    def is_within(self, limit: int) -> bool:
        tokens = self._tree_tokens if self._shares_prompts else self._rows * self.longest
        return tokens <= limit and self._rows * self._longest_completion <= _MOST_CELLS


def _padded_tokens(sequences: list[Sequence]) -> int:
    return len(sequences) * max(sequence.length for sequence in sequences)


def _prompt_key(sequence: Sequence) -> int:
    """Return a hash of the prompt that is the same in every process. A collision only makes the plan slightly worse."""
    images = sum(span.key for span in sequence.images) % 2**32
    return zlib.crc32(np.ascontiguousarray(sequence.prompt, dtype=np.int32).data, images)
