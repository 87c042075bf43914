"""Attention over a prefix tree with FlexAttention, which handles the whole row in one call and copies no keys."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from umbel.kernels.attention import AttentionOptions, Sight, TreeAttention, apply_sinks
from umbel.kernels.compiler import Compiler
from umbel.kernels.tree_plain import BlockAttention
from umbel.tree import Integers, PrefixTree

BLOCK = 128
_MIN_TOKENS = 2 * BLOCK  # a shorter row would compile separate kernels
_MIN_WIDTH = 16
_MAX_SHARED_MEMORY = 227 * 1024
# The number of head vectors that must fit in shared memory for each tile size. `make test-cards` checks these.
_ROWS_FOR_USUAL_TILES, _ROWS_FOR_SMALL_TILES, _ROWS_FOR_SMALLEST_TILES = 320, 192, 96
_TILE_SIZES = ("fwd_BLOCK_M", "fwd_BLOCK_N", "bwd_BLOCK_M1", "bwd_BLOCK_N1", "bwd_BLOCK_M2", "bwd_BLOCK_N2")


class FlexAttention(TreeAttention):
    """Tree attention with FlexAttention.

    A compiled layer traces through this call, so the layer stays a single graph. Otherwise the kernel is compiled
    separately.
    """

    @staticmethod
    def padded_length(tokens: int) -> int:
        """Round up to whole blocks to avoid bounds checks, which double the kernel's time on an H100."""
        return max(tokens + -tokens % BLOCK, _MIN_TOKENS)

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        super().__init__(tree, device)
        self._length = self.padded_length(len(tree))
        padding = np.arange(len(tree), self._length)  # A padding token attends only to itself.
        self._ends = np.concatenate([tree.ends, padding + 1])
        self._positions = np.pad(tree.positions, (0, len(padding)), mode="edge")
        self._masks: dict[Sight, BlockMask] = {}
        self._is_padded, self._shared_memory = len(tree) < self._length, _shared_memory(device)
        self._plain = BlockAttention(tree, device)

    @staticmethod
    def refusal(query: Tensor, value: Tensor, options: AttentionOptions) -> str | None:
        return "its attention has dropout, which `disable_dropout=True` turns off" if options.dropout else None

    def prepare(self, sights: Iterable[Sight]) -> None:
        for sight in sights:
            if sight not in self._masks:
                self._masks[sight] = self.block_mask(*sight)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        row_bytes = _row_bytes(max(query.size(-1), value.size(-1)), query.dtype)
        if row_bytes * _ROWS_FOR_SMALLEST_TILES > self._shared_memory:  # such as a head size of 512 on a T4
            return self._plain(query, key, value, options)
        self.prepare([options.sight])
        states = self._padded(query), self._padded(key), self._padded(value)
        capped = _softcap_score_mod(torch.full((), options.softcap, device=query.device)) if options.softcap else None
        # Copy the sinks to fp32, so that one compiled kernel serves a parameter of any dtype.
        sinks = None if options.sinks is None else options.sinks.to(torch.float32, copy=True)
        tiles = {"IS_DIVISIBLE": True, **_tile_options(row_bytes, self._shared_memory)}
        output = _kernel(*states, capped, self._masks[options.sight], options.scale, sinks, tiles).transpose(1, 2)
        return (output[:, : query.size(2)] if self._is_padded else output)[..., : value.size(-1)].contiguous()

    @torch.compiler.disable
    def block_mask(self, window: int | None, chunk: int | None = None, two_way: bool = False) -> BlockMask:
        """Build the block mask from each block's minima and maxima.

        The tables have an entry for each pair of blocks, so they are built on the device and the host's work is linear.
        """
        sight = Sight(window, chunk, two_way)
        columns = np.stack([self._ends, self._positions, sight.earliest(self._positions), self._lasts(sight)])
        blocks = columns.reshape(len(columns), -1, BLOCK)
        bounds = self._to_device(np.stack([blocks.min(-1), blocks.max(-1)], axis=1))
        (first_end, last_end), (lowest, highest), earliest, lasts = *bounds[:2], *bounds[2:, :, :, None]
        keys = torch.arange(blocks.shape[1], device=self._device) * BLOCK
        queries = keys[:, None]
        some = (keys <= lasts[1]) & (last_end > queries)
        every = (keys + BLOCK - 1 <= lasts[0]) & (first_end >= queries + BLOCK)
        if window or chunk:
            some &= highest >= earliest[0]
            every &= lowest >= earliest[1]
        return BlockMask.from_kv_blocks(
            *self._kv_blocks(some & ~every),
            *self._kv_blocks(every),
            BLOCK_SIZE=BLOCK,
            mask_mod=self._mask_mod(sight),
            seq_lengths=(self._length, self._length),
        )

    def _lasts(self, sight: Sight) -> Integers:
        """Return the last row index that each token attends to."""
        places = np.arange(len(self._ends))
        if not sight.two_way:
            return places
        ahead = np.concatenate([self._tree.lasts, places[len(self._tree) :]]) - places
        return places + sight.latest(self._positions, ahead) - self._positions

    def _mask_mod(self, sight: Sight) -> Callable[..., Tensor]:
        ends = self._to_device(self._ends)
        if sight == Sight():
            return lambda batch, head, query, key: (key <= query) & (query < ends[key])
        # The first visible position is a tensor, so that one compiled kernel serves every window and chunk size.
        positions, first = self._to_device(self._positions), self._to_device(sight.earliest(self._positions))
        if not sight.two_way:
            return lambda batch, head, query, key: (
                (key <= query) & (query < ends[key]) & (positions[key] >= first[query])
            )
        lasts = self._to_device(self._lasts(sight))
        return lambda batch, head, query, key: (
            (key <= lasts[query]) & (query < ends[key]) & (positions[key] >= first[query])
        )

    def _kv_blocks(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Return each query block's number of chosen key blocks, and the key block indices with the chosen first."""
        flags = chosen[None, None].to(torch.int8)
        return flags.sum(-1, dtype=torch.int32), flags.argsort(dim=-1, descending=True, stable=True).int()

    def _to_device(self, values: NDArray[Any]) -> Tensor:
        return torch.from_numpy(values.astype(np.int32)).to(self._device, non_blocking=True)

    def _padded(self, states: Tensor) -> Tensor:
        """Pad `states` and give them the same stride order for every model and length, so one kernel serves all."""
        rows = states.transpose(1, 2)
        if rows.size(-1) < _MIN_WIDTH:
            rows = F.pad(rows, (0, _MIN_WIDTH - rows.size(-1)))
        if self._is_padded:
            rows = F.pad(rows, (0, 0, 0, 0, 0, self._length - rows.size(1)))
        return rows.contiguous().transpose(1, 2)


def _softcap_score_mod(cap: Tensor) -> Callable[..., Tensor]:
    return lambda score, batch, head, query, key: torch.tanh(score / cap) * cap


def _row_bytes(width: int, dtype: torch.dtype) -> int:
    """Return the size of one head vector in the kernel, which rounds the width up to a power of two."""
    return next(2**bits for bits in range(4, 16) if width <= 2**bits) * dtype.itemsize


def _tile_options(row_bytes: int, shared_memory: int) -> dict[str, int]:
    """Return kernel options with smaller tiles if torch's defaults would not fit in the GPU's shared memory."""
    if row_bytes * _ROWS_FOR_USUAL_TILES <= shared_memory:
        return {}
    size = 32 if row_bytes * _ROWS_FOR_SMALL_TILES <= shared_memory else 16
    return dict.fromkeys(_TILE_SIZES, size) | {"fwd_num_stages": 2 if size == 32 else 1, "bwd_num_stages": 1}


def _shared_memory(device: torch.device) -> int:
    """Return the shared memory limit of one thread block in bytes, or the maximum if the device reports none."""
    properties = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return getattr(properties, "shared_memory_per_block_optin", _MAX_SHARED_MEMORY)


def _flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    capped: Any,
    mask: BlockMask,
    scale: float,
    sinks: Tensor | None,
    tiles: Any,
) -> Any:
    if not torch.compiler.is_compiling():
        raise RuntimeError(
            "FlexAttention was not compiled, and would materialize all attention scores. Set `torch_compile=False`."
        )
    if sinks is None:
        return flex_attention(query, key, value, capped, mask, scale, enable_gqa=True, kernel_options=tiles)
    output, extras = flex_attention(
        query, key, value, capped, mask, scale, enable_gqa=True, kernel_options=tiles, return_aux=AuxRequest(lse=True)
    )
    assert extras.lse is not None
    return apply_sinks(output, extras.lse, sinks[:, None])


def _kernel(*arguments: Any) -> Tensor:
    return (_flex if torch.compiler.is_compiling() else Compiler()(_flex))(*arguments)
