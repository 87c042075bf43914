"""Attention over the shared-prompt layout, as a few dense blocks.

One mask over the whole row would cost the square of its length. One call for each completion would copy the
prompt's keys once for each. So neighbouring pieces with the same context share a block, until the block is long
enough to pay for its copy of that context.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from umbel.modeling.attention import AttentionOptions
from umbel.modeling.cpu_attention import Tile, tiled_attention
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
        self._block = partial(_Block, positions=positions, device=device)
        self._least = _CPU_BLOCK_TOKENS if device.type == "cpu" else _ACCELERATOR_BLOCK_TOKENS

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if _suits_tiles(key, value, options):
            tiles = [block.tile(options.window, query.dtype) for block in self._small_blocks]
            return tiled_attention(query, key, value, tiles, options.scale)

        # One gather and one split: slicing for each block would zero-fill a whole row for each in the backward pass.
        key_counts = [len(block.keys) for block in self._blocks]
        keys, values = (states.index_select(2, self._key_places).split(key_counts, 2) for states in (key, value))
        queries = query.split([block.queries for block in self._blocks], 2)
        outputs = [
            block.attend(*states, options).transpose(1, 2)
            for block, states in zip(self._blocks, zip(queries, keys, values, strict=True), strict=True)
        ]
        return torch.cat(outputs, dim=1)

    @cached_property
    def _blocks(self) -> list["_Block"]:
        limits = ((family, max(self._least, len(family.context) // 2)) for family in self.families)
        return [self._block(run) for family, limit in limits for run in _runs(family, limit)]

    @cached_property
    def _small_blocks(self) -> list["_Block"]:
        """A tile holds all its scores, and its copy of the context is soon freed, so it is short in any context."""
        runs = (run for family in self.families for run in _runs(family, _CPU_BLOCK_TOKENS))
        return [self._block(part) for run in runs for part in _cut(run)]

    @cached_property
    def _key_places(self) -> Tensor:
        return torch.cat([block.keys for block in self._blocks])


def _suits_tiles(key: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    return key.device.type == "cpu" and key.shape == value.shape and options.softcap is None and not options.dropout


def _runs(family: Family, limit: int) -> Iterator[Family]:
    pieces: list[range] = []
    for piece in filter(None, family.pieces):
        if pieces and piece.stop - pieces[0].start > limit:
            yield Family(family.context, pieces)
            pieces = []
        pieces.append(piece)
    if pieces:
        yield Family(family.context, pieces)


def _cut(run: Family) -> Iterator[Family]:
    """A long piece as equal parts, each the context of the next, so that few of its masked-out scores are computed."""
    piece, *others = run.pieces
    if others or (count := round(len(piece) / _CPU_BLOCK_TOKENS)) < 2:
        yield run
        return
    for start, stop in pairwise(len(piece) * number // count for number in range(count + 1)):
        yield Family([*run.context, *piece[:start]], [piece[start:stop]])


class _Block:
    def __init__(self, family: Family, positions: Sequence[int], device: torch.device) -> None:
        keys = [*family.context, *chain(*family.pieces)]
        self.keys = index_tensor(keys, device)
        self._context = len(family.context)
        self.queries = len(keys) - self._context
        self._is_one_sequence = len(family.pieces) == 1
        self._longest = len(family.context) + max(map(len, family.pieces))
        owners = [-1] * len(family.context) + [piece.start for piece in family.pieces for _ in piece]
        self._owners = index_tensor(owners, device)
        self._positions = index_tensor([positions[place] for place in keys], device)
        self._biases: dict[tuple[int, torch.dtype, int], Tensor] = {}

    def tile(self, window: int | None, dtype: torch.dtype) -> Tile:
        if (reach := self._reach(window)) == self._longest:
            return Tile(self.keys, self._bias(window, dtype, start=self._context))
        start = max(self._context + 1 - reach, 0)
        return Tile(self.keys[start:], self._bias(window, dtype, start))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        # Only some kernels take grouped heads, and the one that takes anything holds every score.
        key, value = (states.repeat_interleave(query.size(1) // states.size(1), 1) for states in (key, value))
        if options.softcap is not None:
            scores = options.cap(query @ key.mT * options.scale) + self._bias(options.window, query.dtype)
            return F.dropout(scores.softmax(-1, dtype=torch.float32), options.dropout).to(value.dtype) @ value

        attend = partial(F.scaled_dot_product_attention, dropout_p=options.dropout, scale=options.scale)
        if self._is_one_sequence and self._reach(options.window) == self.queries == len(self.keys):
            return attend(query, key, value, is_causal=True)
        return attend(query, key, value, self._bias(options.window, query.dtype))

    def _reach(self, window: int | None) -> int:
        return min(window or self._longest, self._longest)

    def _bias(self, window: int | None, dtype: torch.dtype, start: int = 0) -> Tensor:
        """The additive `[queries, keys]` mask of the keys from `start` on, built once and shared by all layers."""
        if (kind := (self._reach(window), dtype, start)) not in self._biases:
            owners = self._owners[start:]
            distance = self._positions[-self.queries :, None] - self._positions[start:]
            related = (owners == -1) | (owners == owners[-self.queries :, None])
            visible = related & (distance >= 0) & (distance < self._reach(window))
            self._biases[kind] = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        return self._biases[kind]
