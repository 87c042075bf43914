"""The plain layout, for models that cannot share prompts: a row for each pair."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from umbel.types import Tokens, joined
from umbel.utils.tensors import index_tensor


class PaddedLayout:
    """Padding goes after the completion, where no causal model can see it, whether or not it reads the mask.

    Attributes:
        places: For each pair, where in the flattened batch each of its tokens stands.
    """

    def __init__(self, pairs: Sequence[Tokens], device: torch.device) -> None:
        rows = list(map(joined, pairs))
        width = max(map(len, rows))
        self.places = [number * width + np.arange(len(row)) for number, row in enumerate(rows)]
        self._ids = index_tensor([np.pad(row, (0, width - len(row)), "edge") for row in rows], device)
        self._mask = index_tensor([np.arange(width) < len(row) for row in rows], device)

    def inputs(self) -> dict[str, Any]:
        return {"input_ids": self._ids, "attention_mask": self._mask, "use_cache": False}

    def token_counts(self) -> Tensor:
        return self._mask
