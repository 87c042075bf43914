"""The fallback layout for models that cannot use a prefix tree, with one padded row per sequence."""

from typing import Any

import numpy as np
import torch

from umbel.modeling.images import ImageReader, require_reader
from umbel.types import Sequence, joined
from umbel.utils.tensors import index_tensor


class PaddedLayout:
    """A right-padded batch. Right padding cannot affect a causal model, even one that ignores the attention mask.

    Attributes:
        places: The indices of each sequence's tokens in the flattened batch.
    """

    def __init__(self, sequences: list[Sequence], device: torch.device, reader: ImageReader | None = None) -> None:
        rows = list(map(joined, sequences))
        width = max(map(len, rows))
        self.places = [number * width + np.arange(len(row)) for number, row in enumerate(rows)]
        self._ids = index_tensor([np.pad(row, (0, width - len(row)), "edge") for row in rows], device)
        spans = [span for sequence in sequences for span in sequence.images]
        self._images = require_reader(reader).inputs(spans, self._ids) if spans else {}
        self._mask = index_tensor([np.arange(width) < len(row) for row in rows], device)

    def inputs(self) -> dict[str, Any]:
        return {"input_ids": self._ids, "attention_mask": self._mask, "use_cache": False} | self._images
