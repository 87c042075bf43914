"""Attention over a prefix tree by FlexAttention: one call for the whole row, which copies nothing."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from umbel.kernels.attention import AttentionOptions, Sight, TreeAttention, drained
from umbel.kernels.compiler import Compiler
from umbel.tree import Integers, PrefixTree

BLOCK = 128
_LEAST_TOKENS = 2 * BLOCK  # a shorter row would compile kernels of its own
_LEAST_WIDTH = 16
# For wider heads, torch's own tiles for the forward pass fit no card's shared memory.
_MOST_USUAL_WIDTH = 256
_SMALL_TILES = {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 16, "fwd_num_stages": 1}


class FlexAttention(TreeAttention):
    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        super().__init__(tree, device)
        self._length = max(len(tree), _LEAST_TOKENS)
        # The kernel reads whole blocks. A token of the padding sees itself alone.
        padding = np.arange(len(tree), self._length + -self._length % BLOCK)
        self._ends = np.concatenate([tree.ends, padding + 1])
        self._positions = np.pad(tree.positions, (0, len(padding)), mode="edge")
        self._masks: dict[Sight, BlockMask] = {}

    @staticmethod
    def refusal(query: Tensor, value: Tensor, options: AttentionOptions) -> str | None:
        return "its attention has dropout, which `disable_dropout=True` turns off" if options.dropout else None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.sight not in self._masks:
            self._masks[options.sight] = self.block_mask(*options.sight)
        states = map(self._padded, (query, key, value))
        capped = _capping(torch.full((), options.softcap, device=query.device)) if options.softcap else None
        # A copy, so that one kernel serves a parameter of any precision.
        sinks = None if options.sinks is None else options.sinks.to(torch.float32, copy=True)
        output = _kernel(*states, capped, self._masks[options.sight], options.scale, sinks).transpose(1, 2)
        return output[:, : len(self._tree), :, : value.size(-1)].contiguous()

    def block_mask(self, window: int | None, chunk: int | None = None, two_way: bool = False) -> BlockMask:
        """Worked out from each block's extremes, so that nothing is computed for each pair of tokens."""
        sight = Sight(window, chunk, two_way)
        columns = self._ends, self._positions, sight.earliest(self._positions), self._lasts(sight)
        ends, positions, earliest, lasts = (each.reshape(-1, BLOCK) for each in columns)
        keys = np.arange(len(ends)) * BLOCK
        queries = keys[:, None]
        some = (keys <= lasts.max(1)[:, None]) & (ends.max(1) > queries)
        every = (keys + BLOCK - 1 <= lasts.min(1)[:, None]) & (ends.min(1) >= queries + BLOCK)
        if window or chunk:
            some &= positions.max(1) >= earliest.min(1)[:, None]
            every &= positions.min(1) >= earliest.max(1)[:, None]
        return BlockMask.from_kv_blocks(
            *self._listed(some & ~every),
            *self._listed(every),
            BLOCK_SIZE=BLOCK,
            mask_mod=self._sees(sight),
            seq_lengths=(self._length, self._length),
        )

    def _lasts(self, sight: Sight) -> Integers:
        """The last place that each token sees."""
        places = np.arange(len(self._ends))
        if not sight.two_way:
            return places
        ahead = np.concatenate([self._tree.lasts, places[len(self._tree) :]]) - places
        return places + sight.latest(self._positions, ahead) - self._positions

    def _sees(self, sight: Sight) -> Callable[..., Tensor]:
        ends = self._sent(self._ends)
        if sight == Sight():
            return lambda batch, head, query, key: (key <= query) & (query < ends[key])
        # As a tensor, so that one kernel serves every window and chunk.
        positions, first = self._sent(self._positions), self._sent(sight.earliest(self._positions))
        if not sight.two_way:
            return lambda batch, head, query, key: (
                (key <= query) & (query < ends[key]) & (positions[key] >= first[query])
            )
        lasts = self._sent(self._lasts(sight))
        return lambda batch, head, query, key: (
            (key <= lasts[query]) & (query < ends[key]) & (positions[key] >= first[query])
        )

    def _listed(self, chosen: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
        """For each block of queries, how many blocks of keys are chosen, and their numbers before the others'."""
        chosen = chosen[None, None]
        return self._sent(chosen.sum(-1)), self._sent(np.argsort(~chosen, axis=-1, kind="stable"))

    def _sent(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values.astype(np.int32)).to(self._device, non_blocking=True)

    def _padded(self, states: Tensor) -> Tensor:
        """With the same strides whatever the model and the length, so that one kernel serves all."""
        rows = states.transpose(1, 2)
        if any(padding := (0, max(_LEAST_WIDTH - rows.size(-1), 0), 0, 0, 0, self._length - len(self._tree))):
            rows = F.pad(rows, padding)
        return rows.contiguous().transpose(1, 2)


def _capping(cap: Tensor) -> Callable[..., Tensor]:
    return lambda score, batch, head, query, key: torch.tanh(score / cap) * cap


def _flex(
    query: Tensor, key: Tensor, value: Tensor, capped: Any, mask: BlockMask, scale: float, sinks: Tensor | None
) -> Any:
    if not torch.compiler.is_compiling():
        raise RuntimeError("FlexAttention was not compiled, and would hold every score. Set `torch_compile=False`.")
    tiles: Any = dict(_SMALL_TILES) if max(query.size(-1), value.size(-1)) > _MOST_USUAL_WIDTH else None
    if sinks is None:
        return flex_attention(query, key, value, capped, mask, scale, enable_gqa=True, kernel_options=tiles)
    output, extras = flex_attention(
        query, key, value, capped, mask, scale, enable_gqa=True, kernel_options=tiles, return_aux=AuxRequest(lse=True)
    )
    assert extras.lse is not None
    return drained(output, extras.lse, sinks[:, None])


def _kernel(*arguments: Any) -> Tensor:
    return Compiler()(_flex)(*arguments)
