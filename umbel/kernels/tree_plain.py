"""Attention over a prefix tree on any device, as a few dense blocks.

A block is a span of the row. Its keys are its own tokens and its first token's ancestors, since in depth-first order
no other earlier token is an ancestor of any in it.
"""

from collections.abc import Iterator
from functools import cached_property, partial
from itertools import pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from umbel.kernels.attention import AttentionOptions, TreeAttention
from umbel.kernels.tree_cpu import Tile, tiled_attention
from umbel.tree import Integers, PrefixTree
from umbel.utils.tensors import index_tensor

# Below these sizes, a call's fixed cost outweighs the masked-out work that a smaller block saves.
_CPU_BLOCK_TOKENS = 128
_ACCELERATOR_BLOCK_TOKENS = 2048
# cuDNN plans anew for each shape, and blocks never repeat one.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]


class BlockAttention(TreeAttention):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if _suits_tiles(key, value, options):
            tiles = [block.tile(options.window, query.dtype) for block in self._small_blocks]
            return tiled_attention(query, key, value, tiles, options.scale)

        # One gather and one split: slicing for each block would zero-fill a whole row for each in the backward pass.
        key_counts = [len(block.keys) for block in self._blocks]
        keys, values = (states.index_select(2, self._key_places).split(key_counts, 2) for states in (key, value))
        queries = query.split([block.queries for block in self._blocks], 2)
        with sdpa_kernel(_WITHOUT_CUDNN):
            outputs = [
                block.attend(*states, options).transpose(1, 2)
                for block, states in zip(self._blocks, zip(queries, keys, values, strict=True), strict=True)
            ]
        return torch.cat(outputs, dim=1)

    @cached_property
    def _blocks(self) -> list["_Block"]:
        """Each keeps its copy of the context for the backward pass, so it is long enough to pay for that."""
        least = _CPU_BLOCK_TOKENS if self._device.type == "cpu" else _ACCELERATOR_BLOCK_TOKENS
        spans = _merged_runs(self._tree, least, share_of_context=0.5)
        return [_Block(self._tree, context, span, self._device) for context, span in spans]

    @cached_property
    def _small_blocks(self) -> list["_Block"]:
        """A tile holds all its scores, and its copy of the context is soon freed, so it is short in any context."""
        spans = _merged_runs(self._tree, _CPU_BLOCK_TOKENS, share_of_context=0)
        return [_Block(self._tree, *part, self._device) for context, span in spans for part in _cut(context, span)]

    @cached_property
    def _key_places(self) -> Tensor:
        return torch.cat([block.keys for block in self._blocks])


def _suits_tiles(key: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    return key.device.type == "cpu" and key.shape == value.shape and options.softcap is None and not options.dropout


def _merged_runs(tree: PrefixTree, least: int, share_of_context: float) -> Iterator[tuple[Integers, range]]:
    """Each block's context and span. Short runs share one, if they see most of the same context."""
    first, *others = tree.runs
    stop = first.span.stop
    for run in others:
        limit = max(least, first.depth * share_of_context)
        if run.span.stop - first.span.start > limit or first.depth - run.depth > limit:
            yield first.places[: first.depth], range(first.span.start, stop)
            first = run
        stop = run.span.stop
    yield first.places[: first.depth], range(first.span.start, stop)


def _cut(context: Integers, span: range) -> Iterator[tuple[Integers, range]]:
    """A long run as equal parts, each the context of the next, so that few of its masked-out scores are computed."""
    count = max(round(len(span) / _CPU_BLOCK_TOKENS), 1)
    for start, stop in pairwise(span.start + len(span) * number // count for number in range(count + 1)):
        yield np.concatenate([context, np.arange(span.start, start)]), range(start, stop)


class _Block:
    def __init__(self, tree: PrefixTree, context: Integers, span: range, device: torch.device) -> None:
        keys = np.concatenate([context, np.arange(span.start, span.stop)])
        ends, positions = tree.ends[keys], tree.positions[keys]
        self.queries = len(span)
        self.keys, self._ends, self._positions = index_tensor(np.stack([keys, ends, positions]), device)
        self._common = int((ends[: len(context)] >= span.stop).sum())  # the first keys, which every query descends from
        self._shallowest = int(positions[len(context) :].min())
        self._longest = int(positions.max()) + 1
        self._biases: dict[tuple[int, torch.dtype, int], Tensor] = {}

    def tile(self, window: int | None, dtype: torch.dtype) -> Tile:
        if (reach := self._reach(window)) == self._longest:
            return Tile(self.keys, self._bias(window, dtype, start=self._common))
        start = max(self._shallowest + 1 - reach, 0)
        return Tile(self.keys[start:], self._bias(window, dtype, start))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        # Only some kernels take grouped heads, and the one that takes anything holds every score.
        key, value = (states.repeat_interleave(query.size(1) // states.size(1), 1) for states in (key, value))
        if options.softcap is not None:
            scores = options.cap(query @ key.mT * options.scale) + self._bias(options.window, query.dtype)
            return F.dropout(scores.softmax(-1, dtype=torch.float32), options.dropout).to(value.dtype) @ value

        attend = partial(F.scaled_dot_product_attention, dropout_p=options.dropout, scale=options.scale)
        if self._reach(options.window) == self.queries == len(self.keys):  # one whole sequence
            return attend(query, key, value, is_causal=True)
        return attend(query, key, value, self._bias(options.window, query.dtype))

    def _reach(self, window: int | None) -> int:
        return min(window or self._longest, self._longest)

    def _bias(self, window: int | None, dtype: torch.dtype, start: int = 0) -> Tensor:
        """The additive `[queries, keys]` mask of the keys from `start` on, built once and shared by all layers."""
        if (kind := (self._reach(window), dtype, start)) not in self._biases:
            queries = self.keys[-self.queries :, None]
            distance = self._positions[-self.queries :, None] - self._positions[start:]
            visible = (self.keys[start:] <= queries) & (queries < self._ends[start:]) & (distance < self._reach(window))
            self._biases[kind] = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        return self._biases[kind]
