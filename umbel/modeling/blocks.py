"""Attention over the shared-prompt layout, as a few dense blocks.

One mask over the whole row would cost the square of its length. One call for each completion would copy the
prompt's keys once for each. So neighbouring pieces with the same context share a block, until the block is long
enough to pay for its copy of that context.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
import torch.nn.functional as F
from torch import Tensor

from umbel.modeling.attention import AttentionOptions
from umbel.utils.models import index_tensor

# Below these sizes, a call's fixed cost outweighs the masked-out work that a smaller block saves.
_CPU_BLOCK_TOKENS = 128
_ACCELERATOR_BLOCK_TOKENS = 2048


@dataclass
class Family:
    """Adjacent pieces of the row that each continue the same `context`. Both are given as places in the row."""

    context: list[int]
    pieces: list[range]


class BlockAttention:
    """An `Attention` for the row that `families` cover, in order."""

    def __init__(self, families: Sequence[Family], positions: Sequence[int], device: torch.device) -> None:
        self.families = families
        least = _CPU_BLOCK_TOKENS if device.type == "cpu" else _ACCELERATOR_BLOCK_TOKENS
        parts = [part for family in families for part in _split(family, max(least, len(family.context) // 2))]
        self._blocks = [_Block(part, positions, device) for part in parts]
        self._key_places = index_tensor([place for block in self._blocks for place in block.keys], device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        # One gather and one split: slicing for each block would zero-fill a whole row for each in the backward pass.
        key_counts = [len(block.keys) for block in self._blocks]
        keys, values = (states.index_select(2, self._key_places).split(key_counts, 2) for states in (key, value))
        queries = query.split([block.queries for block in self._blocks], 2)
        outputs = [
            block.attend(*states, options).transpose(1, 2)
            for block, states in zip(self._blocks, zip(queries, keys, values, strict=True), strict=True)
        ]
        return torch.cat(outputs, dim=1)


def _split(family: Family, limit: int) -> Iterator[Family]:
    pieces: list[range] = []
    for piece in filter(None, family.pieces):
        if pieces and piece.stop - pieces[0].start > limit:
            yield Family(family.context, pieces)
            pieces = []
        pieces.append(piece)
    if pieces:
        yield Family(family.context, pieces)


class _Block:
    def __init__(self, family: Family, positions: Sequence[int], device: torch.device) -> None:
        self.keys = [*family.context, *chain(*family.pieces)]
        self.queries = len(self.keys) - len(family.context)
        self._is_one_sequence = len(family.pieces) == 1
        self._longest = len(family.context) + max(map(len, family.pieces))
        owners = [-1] * len(family.context) + [piece.start for piece in family.pieces for _ in piece]
        self._owners = index_tensor(owners, device)
        self._positions = index_tensor([positions[place] for place in self.keys], device)
        self._biases: dict[tuple[int | None, torch.dtype, int], Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        window = options.window if options.window and options.window < self._longest else None
        if options.softcap is not None or query.device.type != "cpu":
            # Only some accelerator kernels take grouped heads, and the one that takes anything holds every score.
            key, value = (states.repeat_interleave(query.size(1) // states.size(1), 1) for states in (key, value))
        if options.softcap is not None:
            scores = options.cap(query @ key.mT * options.scale) + self._bias(window, query.dtype)
            return F.dropout(scores.softmax(-1, dtype=torch.float32), options.dropout).to(value.dtype) @ value

        attend = partial(F.scaled_dot_product_attention, dropout_p=options.dropout, scale=options.scale)
        group = query.size(1) // key.size(1)
        if self._is_one_sequence and window is None and self.queries == len(self.keys):
            return attend(query, key, value, is_causal=True, enable_gqa=group > 1)
        # A key head's queries go in as one longer matrix, which a CPU multiplies faster.
        stacked = query.reshape(1, key.size(1), group * self.queries, -1)
        return attend(stacked, key, value, self._bias(window, query.dtype, group)).reshape(*query.shape[:3], -1)

    def _bias(self, window: int | None, dtype: torch.dtype, repeats: int = 1) -> Tensor:
        """The additive `[repeats × queries, keys]` mask, built once and shared by all layers."""
        if (window, dtype, repeats) not in self._biases:
            distance = self._positions[-self.queries :, None] - self._positions
            related = (self._owners == -1) | (self._owners == self._owners[-self.queries :, None])
            visible = related & (distance >= 0) & (distance < (window or self._longest))
            bias = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
            self._biases[window, dtype, repeats] = bias.repeat(repeats, 1)
        return self._biases[window, dtype, repeats]
