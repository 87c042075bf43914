"""Attention over a prefix tree by FlexAttention: one call for the whole row, which copies nothing."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from umbel.kernels.attention import AttentionOptions, TreeAttention
from umbel.kernels.compiler import Compiler
from umbel.tree import PrefixTree

BLOCK = 128
_LEAST_TOKENS = 2 * BLOCK  # a shorter row would compile kernels of its own
_LEAST_WIDTH = 16


class FlexAttention(TreeAttention):
    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        super().__init__(tree, device)
        self._length = max(len(tree), _LEAST_TOKENS)
        # The kernel reads whole blocks. A token of the padding sees itself alone.
        padding = np.arange(len(tree), self._length + -self._length % BLOCK)
        self._ends = np.concatenate([tree.ends, padding + 1])
        self._positions = np.pad(tree.positions, (0, len(padding)), mode="edge")
        self._masks: dict[int | None, BlockMask] = {}

    @staticmethod
    def refusal(query: Tensor, value: Tensor, options: AttentionOptions) -> str | None:
        return "its attention has dropout, which `disable_dropout=True` turns off" if options.dropout else None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.window not in self._masks:
            self._masks[options.window] = self.block_mask(options.window)
        states = map(self._padded, (query, key, value))
        capped = _capping(torch.full((), options.softcap, device=query.device)) if options.softcap else None
        output = _kernel(*states, capped, self._masks[options.window], options.scale).transpose(1, 2)
        return output[:, : len(self._tree), :, : value.size(-1)].contiguous()

    def block_mask(self, window: int | None) -> BlockMask:
        """Worked out from each block's extremes, so that nothing is computed for each pair of tokens."""
        ends, positions = self._ends.reshape(-1, BLOCK), self._positions.reshape(-1, BLOCK)
        keys = np.arange(len(ends))
        queries = keys[:, None]
        some = (keys <= queries) & (ends.max(1) > queries * BLOCK)
        every = (keys < queries) & (ends.min(1) >= (queries + 1) * BLOCK)
        if window:
            some &= positions.max(1) > positions.min(1)[:, None] - window
            every &= positions.min(1) > positions.max(1)[:, None] - window
        return BlockMask.from_kv_blocks(
            *self._listed(some & ~every),
            *self._listed(every),
            BLOCK_SIZE=BLOCK,
            mask_mod=self._sees(window),
            seq_lengths=(self._length, self._length),
        )

    def _sees(self, window: int | None) -> Callable[..., Tensor]:
        ends = self._sent(self._ends)
        if not window:
            return lambda batch, head, query, key: (key <= query) & (query < ends[key])
        # As a tensor, so that one kernel serves every window.
        positions, horizon = self._sent(self._positions), self._sent(self._positions - window)
        return lambda batch, head, query, key: (key <= query) & (query < ends[key]) & (positions[key] > horizon[query])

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


def _flex(query: Tensor, key: Tensor, value: Tensor, capped: Any, mask: BlockMask, scale: float) -> Any:
    if not torch.compiler.is_compiling():
        raise RuntimeError("FlexAttention was not compiled, and would hold every score. Set `torch_compile=False`.")
    return flex_attention(query, key, value, capped, mask, scale, enable_gqa=True)


def _kernel(*arguments: Any) -> Tensor:
    return Compiler()(_flex)(*arguments)
