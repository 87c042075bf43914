"""The plain layout, for models that cannot share prompts: a row for each sequence."""

from typing import Any

import numpy as np
import torch

from umbel.modeling.images import ImageReader, require_reader
from umbel.types import Sequence, joined
from umbel.utils.tensors import index_tensor


class PaddedLayout:
    """Padding goes after the completion, where no causal model can see it, whether or not it reads the mask.

    Attributes:
        places: For each sequence, where in the flattened batch each of its tokens stands.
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
