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
from umbel.kernels.recurrent_tree import TreeRecurrence
from umbel.kernels.tree_plain import BlockAttention
from umbel.modeling.attention import Routed
from umbel.modeling.images import ImageReader, position_ids, require_reader
from umbel.tree import Integers, PrefixTree
from umbel.types import Tokens, joined_keys
from umbel.utils.tensors import index_tensor


class TreeLayout:
    """Pairs laid out with every shared start once.

    Args:
        kernel: Computes the attention. Plain blocks take any call that it refuses.

    Attributes:
        places: For each pair, where in the row each of its tokens stands.
    """

    def __init__(
        self,
        pairs: Sequence[Tokens],
        device: torch.device,
        kernel: type[TreeAttention] = BlockAttention,
        reader: ImageReader | None = None,
    ) -> None:
        self.tree = PrefixTree(list(map(joined_keys, pairs)))
        self.places = self.tree.places
        self._pairs, self._device = pairs, device
        self._reader = require_reader(reader) if any(pair.images for pair in pairs) else None
        self._kernel = kernel(self.tree, device)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        options = self._reader.options(options) if self._reader else options
        kernel = self._plain if self._kernel.refusal(query, value, options) else self._kernel
        return kernel(query, key, value, options)

    def routed(self, attention: Attention | None = None) -> Routed:
        positions = index_tensor(self.tree.positions, self._device)
        return Routed(attention or self.attention, TreeRecurrence(self.tree, self._device), positions)

    def inputs(self, attention: Attention | None = None) -> dict[str, Any]:
        """The keywords for the model's forward."""
        if (reader := self._reader) is None:
            return self.routed(attention).inputs(index_tensor(self.tree.ids[None], self._device))
        placed = list(zip(self._pairs, self.places, strict=True))
        spans = {places[span.stop - 1]: span for pair, places in placed for span in pair.images}
        own = [reader.positions(self.tree.ids[places], pair.images) for pair, places in placed]
        positions = np.empty((max(map(len, own)), len(self.tree)), dtype=np.int64)
        for places, values in zip(self.places, own, strict=True):
            positions[:, places] = values
        ids = index_tensor(reader.ids(self.tree.ids)[None], self._device)
        images = reader.inputs([spans[place] for place in sorted(spans)], ids)
        return self.routed(attention).inputs(ids, position_ids(positions, self._device)) | images

    @cached_property
    def _plain(self) -> TreeAttention:
        return BlockAttention(self.tree, self._device)


def predicting_places(pairs: Sequence[Tokens], places: Sequence[Integers], device: torch.device) -> Tensor:
    """Where the token before each completion token stands."""
    rows = [row[len(pair.prompt) - 1 : pair.length - 1] for pair, row in zip(pairs, places, strict=True)]
    return index_tensor(np.concatenate(rows), device)
