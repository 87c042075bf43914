"""The layout of a prefix tree as one unpadded row for a model's forward pass.

Each token keeps the position that it has in its own sequences, and attends to its ancestors and itself.
"""

from collections import abc
from collections.abc import Collection
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from umbel.kernels.attention import Attention, AttentionOptions, Sight, TreeAttention
from umbel.kernels.recurrent_tree import TreeRecurrence
from umbel.kernels.tree_plain import BlockAttention
from umbel.modeling.attention import Routed
from umbel.modeling.images import ImageReader, position_ids, require_reader
from umbel.modeling.ulysses import attend_across
from umbel.tree import Integers, PrefixTree
from umbel.types import Sequence, joined_keys
from umbel.utils.context_group import ContextGroup
from umbel.utils.tensors import index_tensor


class TreeLayout:
    """A batch of sequences as one row in which each shared prefix appears once.

    Args:
        kernel: The attention kernel. Any call that it does not support falls back to `BlockAttention`.
        sights: The mask options of the model's layers, if the layers are compiled.
        group: The ranks among which the row is split. The model's inputs are then only this rank's slice.

    Attributes:
        places: The row indices of each sequence's tokens.
        own: The slice of the row that this rank computes.
    """

    def __init__(
        self,
        sequences: list[Sequence],
        device: torch.device,
        kernel: type[TreeAttention] = BlockAttention,
        reader: ImageReader | None = None,
        sights: Collection[Sight] = (),
        group: ContextGroup = ContextGroup(),
    ) -> None:
        keys = list(map(joined_keys, sequences))
        self.tree, self._longest = PrefixTree(keys), max(map(len, keys))
        lengths = (kernel.padded_length(each) if sights else each for each in count(len(self.tree)))
        if missing := next(each for each in lengths if each % group.size == 0) - len(self.tree):
            shared = max(len(each) - len(np.trim_zeros(each, "f")) for each in keys)
            self.tree = PrefixTree([*keys, np.zeros(shared + missing, dtype=np.int64)])
        self.places = self.tree.places[: len(sequences)]
        self._sequences, self._device, self._group = sequences, device, group
        self.own = group.own_slice(len(self.tree))
        self._reader = require_reader(reader) if any(sequence.images for sequence in sequences) else None
        self._kernel, self._plain = kernel(self.tree, device), BlockAttention(self.tree, device)
        self._kernel.prepare(
            self._options(AttentionOptions(1.0, each.window, chunk=each.chunk)).sight for each in sights
        )

    def attention(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        options = self._options(options)
        kernel = self._plain if self._kernel.refusal(query, value, options) else self._kernel
        if self._group.size > 1:
            return attend_across(self._group, kernel, query, key, value, options)
        return kernel(query, key, value, options)

    def routed(self, attention: Attention | None = None) -> Routed:
        # The padding of a row must not index past the end of a learned position embedding table.
        positions = index_tensor(self.tree.positions[self.own].clip(max=self._longest - 1), self._device)
        return Routed(attention or self.attention, TreeRecurrence(self.tree, self._device), positions)

    def inputs(self, attention: Attention | None = None) -> dict[str, Any]:
        """Return the keyword arguments for the model's `forward`."""
        if (reader := self._reader) is None:
            return self.routed(attention).inputs(index_tensor(self.tree.ids[None, self.own], self._device))
        placed = list(zip(self._sequences, self.places, strict=True))
        spans = {places[span.stop - 1]: span for sequence, places in placed for span in sequence.images}
        own = [reader.positions(self.tree.ids[places], sequence.images) for sequence, places in placed]
        positions = np.zeros((max(map(len, own)), len(self.tree)), dtype=np.int64)
        for places, values in zip(self.places, own, strict=True):
            positions[:, places] = values
        ids = index_tensor(reader.ids(self.tree.ids)[None], self._device)
        images = reader.inputs([spans[place] for place in sorted(spans)], ids)
        return self.routed(attention).inputs(ids, position_ids(positions, self._device)) | images

    def _options(self, options: AttentionOptions) -> AttentionOptions:
        return self._reader.options(options) if self._reader else options


def predicting_places(sequences: list[Sequence], places: abc.Sequence[Integers]) -> Integers:
    """Return the indices of the tokens whose logits predict the completion tokens."""
    rows = [
        row[len(sequence.prompt) - 1 : sequence.length - 1] for sequence, row in zip(sequences, places, strict=True)
    ]
    return np.concatenate(rows)
