"""Attention over a prefix tree by variable-length flash attention, which needs no compiler."""

import inspect
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.utils.checkpoint import checkpoint

from umbel.kernels.attention import AttentionOptions, TreeAttention, drained
from umbel.tree import Integers, PrefixTree
from umbel.utils.tensors import index_tensor

# Older versions of torch take grouped heads without being told.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class _Sequences(NamedTuple):
    """A tree as flash attention reads it.

    Attributes:
        offsets: Where each sequence's queries and keys begin.
        longest: The most queries and keys that one has.
    """

    key_places: Tensor
    offsets: tuple[Tensor, Tensor]
    longest: tuple[int, int]


class VarlenAttention(TreeAttention):
    """Each run is a sequence to flash attention: its own queries, and its ancestors' keys before its own.

    The causal mask is aligned at the ends, which is what a continuation needs.
    """

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        super().__init__(tree, device)
        self._sequences: dict[int | None, _Sequences] = {}

    @staticmethod
    def refusal(query: Tensor, value: Tensor, options: AttentionOptions) -> str | None:
        if query.dtype not in (torch.bfloat16, torch.float16):
            return "flash attention needs `bf16` or `fp16`"
        if options.softcap or options.dropout:
            return "its attention has a soft cap or dropout"
        if options.two_way:
            return "an image's tokens see its later ones, which flash attention's masks cannot say"
        if (width := query.size(-1)) != value.size(-1) or width % 8 or width > 256:
            return "flash attention does not take heads of its size"
        return None

    @torch.compiler.disable  # its shapes depend on the tree
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.chunk not in self._sequences:
            self._sequences[options.chunk] = self._laid_out(options.chunk)
        # Each run gets a copy of its ancestors' keys. Kept for the backward pass, those would undo the tree's saving.
        return checkpoint(self._attend, query, key, value, options, use_reentrant=False, preserve_rng_state=False)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        key_places, offsets, longest = self._sequences[options.chunk]
        query = query[0].transpose(0, 1).contiguous()
        key, value = (states[0].transpose(0, 1).index_select(0, key_places) for states in (key, value))
        window = (options.window - 1 if options.window else -1, 0)

        def attend(query: Tensor, key: Tensor, value: Tensor, **extra: Any) -> Any:
            keywords: dict = {"scale": options.scale, "window_size": window, **_GROUPED, **extra}
            return varlen_attn(query, key, value, *offsets, *longest, **keywords)

        if options.sinks is None:
            return attend(query, key, value)[None]
        output, normalizer = attend(query, key, value, return_aux=AuxRequest(lse=True))
        normalizer = normalizer.detach().T  # it comes as `[heads, tokens]`
        if query.requires_grad or key.requires_grad:
            # torch drops the normalizer's gradient. The mean score has the same one, if its weights are held fixed.
            mean_key = attend(query.detach(), key.detach(), key)
            mean_score = (query.float() * mean_key).sum(-1) * options.scale
            normalizer = normalizer + (mean_score - mean_score.detach())
        return drained(output, normalizer, options.sinks)[None]

    def _laid_out(self, chunk: int | None) -> _Sequences:
        queries, places = zip(*_pieces(self._tree, chunk), strict=True)
        keys = tuple(map(len, places))
        offsets = self._offsets(queries), self._offsets(keys)
        return _Sequences(index_tensor(np.concatenate(places), self._device), offsets, (max(queries), max(keys)))

    def _offsets(self, counts: tuple[int, ...]) -> Tensor:
        return index_tensor(np.cumsum([0, *counts]), self._device).int()


def _pieces(tree: PrefixTree, chunk: int | None) -> Iterator[tuple[int, Integers]]:
    """For each run's part in each chunk, how many queries it has, and the places of its keys."""
    for run in tree.runs:
        size = chunk or len(run.places)
        for start, stop in pairwise([*range(run.depth - run.depth % size, len(run.places), size), len(run.places)]):
            yield stop - max(start, run.depth), run.places[start:stop]
