"""A prefix tree as one unpadded row for a model's forward pass.

Each token has its position in its own sequences, and attends to its ancestors and itself.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from umbel.kernels.attention import Attention, AttentionOptions, TreeAttention
from umbel.kernels.tree_plain import BlockAttention
from umbel.modeling.attention import routed_inputs
from umbel.tree import Integers, PrefixTree
from umbel.types import Tokens, joined
from umbel.utils.tensors import index_tensor


class TreeLayout:
    """Pairs laid out with every shared start once.

    Args:
        kernel: Computes the attention. Plain blocks take any call that it refuses.

    Attributes:
        places: For each pair, where in the row each of its tokens stands.
    """

    def __init__(
        self, pairs: Sequence[Tokens], device: torch.device, kernel: type[TreeAttention] = BlockAttention
    ) -> None:
        self.tree = PrefixTree(list(map(joined, pairs)))
        self.places = self.tree.places
        self._device = device
        self._kernel = kernel(self.tree, device)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        kernel = self._plain if self._kernel.refusal(query, value, options) else self._kernel
        return kernel(query, key, value, options)

    def inputs(self, attention: Attention | None = None) -> dict[str, Any]:
        """The keywords for the model's forward."""
        ids, positions = (index_tensor(values[None], self._device) for values in (self.tree.ids, self.tree.positions))
        return routed_inputs(ids, positions, attention or self.attention)

    def token_counts(self) -> Tensor:
        """For each token of the row, how many pairs it belongs to."""
        return index_tensor(np.bincount(np.concatenate(self.places)), self._device)

    @cached_property
    def _plain(self) -> TreeAttention:
        return BlockAttention(self.tree, self._device)


def predicting_places(pairs: Sequence[Tokens], places: Sequence[Integers], device: torch.device) -> Tensor:
    """Where the token before each completion token stands."""
    rows = [row[len(pair.prompt) - 1 : pair.length - 1] for pair, row in zip(pairs, places, strict=True)]
    return index_tensor(np.concatenate(rows), device)
