"""Sets of token ids that are stored as bitmasks."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


def unpacked(masks: Tensor, start: int, stop: int) -> Tensor:
    """Return bits `start` to `stop` of each row of bytes as booleans. The lowest bit of a byte comes first."""
    shifts = torch.arange(8, dtype=torch.uint8, device=masks.device)
    bits = (masks[:, start // 8 : -(-stop // 8), None] >> shifts) & 1
    return bits.flatten(1)[:, start % 8 :][:, : stop - start].bool()


def allows(mask: bytes, token: int) -> bool:
    return token // 8 < len(mask) and bool(mask[token // 8] >> token % 8 & 1)


class AllowedTokens(NamedTuple):
    """The ids over which each token's softmax is normalized.

    Attributes:
        masks: The distinct bitmasks, with shape `[masks, bytes]`.
        rows: For each token, the index of its bitmask.
    """

    masks: Tensor
    rows: Tensor

    @classmethod
    def of(cls, masks: Sequence[bytes | None], vocabulary: int, device: torch.device) -> "AllowedTokens":
        """Build the table from each token's bitmask. None allows every id."""
        numbers = {mask: number for number, mask in enumerate(dict.fromkeys(masks))}
        size = -(-vocabulary // 8)
        table = b"".join(b"\xff" * size if mask is None else mask[:size].ljust(size, b"\0") for mask in numbers)
        parts = np.frombuffer(table, np.uint8).reshape(-1, size).copy(), np.array([numbers[mask] for mask in masks])
        return cls(*(torch.from_numpy(each).to(device, non_blocking=True) for each in parts))

    def excluded(self, ids: range) -> Tensor:
        """Return a `[tokens, ids]` tensor that is true where an id is not allowed."""
        return (~unpacked(self.masks, ids.start, ids.stop)).index_select(0, self.rows)

    def counts(self, vocabulary: int) -> Tensor:
        """Return the number of ids that each token allows, with shape `[tokens, 1]`."""
        return unpacked(self.masks, 0, vocabulary).sum(-1, keepdim=True).index_select(0, self.rows)
