"""The shared-prompt layout: many prompt and completion pairs as one unpadded row.

    [ start common to all prompts | rest of prompt 1 | rest of prompt 2 | completions of 1 … | completions of 2 … ]

Each piece continues the positions of what precedes it in its own sequence, and attends to that and to itself.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import chain, takewhile
from typing import Any

import torch
from torch import Tensor

from umbel.modeling.attention import Attention, routed_inputs
from umbel.modeling.blocks import BlockAttention, Family
from umbel.types import Ids, TokenPair
from umbel.utils.models import index_tensor


class SharedLayout:
    """Pairs laid out with every shared token once.

    Attributes:
        places: For each pair, where in the row each of its tokens stands.
        attention: Gives each token exactly the keys that it would see in its own sequence.
    """

    def __init__(self, pairs: Sequence[TokenPair], device: torch.device) -> None:
        self._device = device
        self._ids: list[int] = []
        self._positions: list[int] = []

        members: dict[Ids, list[int]] = defaultdict(list)
        for number, pair in enumerate(pairs):
            members[pair.prompt].append(number)
        root = self._append(_common_start(members), position=0)
        rests = {prompt: self._append(prompt[len(root) :], position=len(root)) for prompt in members}
        families = [Family(context=[], pieces=[root]), Family(context=[*root], pieces=[*rests.values()])]

        self.places: list[list[int]] = [[] for _ in pairs]
        for prompt, numbers in members.items():
            family = Family(context=[*root, *rests[prompt]], pieces=[])
            for number in numbers:
                family.pieces.append(self._append(pairs[number].completion, position=len(prompt)))
                self.places[number] = [*family.context, *family.pieces[-1]]
            families.append(family)
        self.attention = BlockAttention(families, self._positions, device)

    def inputs(self, attention: Attention | None = None) -> dict[str, Any]:
        """The keywords for the model's forward."""
        ids, positions = (index_tensor([values], self._device) for values in (self._ids, self._positions))
        return routed_inputs(ids, positions, attention or self.attention)

    def token_counts(self) -> Tensor:
        """For each token of the row, how many pairs it belongs to."""
        return torch.tensor(list(chain(*self.places))).bincount().to(self._device, non_blocking=True)

    def _append(self, ids: Ids, position: int) -> range:
        start = len(self._ids)
        self._ids += ids
        self._positions += range(position, position + len(ids))
        return range(start, len(self._ids))


def _common_start(prompts: Collection[Ids]) -> Ids:
    # What the first and the last in sorted order share, all share.
    columns = zip(min(prompts), max(prompts), strict=False)
    return tuple(first for first, _ in takewhile(lambda column: column[0] == column[1], columns))
