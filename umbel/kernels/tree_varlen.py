"""Attention over a prefix tree with variable-length flash attention, which does not need `torch.compile`."""

import inspect
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.utils.checkpoint import checkpoint

from umbel.kernels.attention import AttentionOptions, TreeAttention, apply_sinks
from umbel.tree import Integers, PrefixTree
from umbel.utils.tensors import index_tensor

# Older versions of torch support grouped-query attention without this argument.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class _Sequences(NamedTuple):
    """A prefix tree in the input format of variable-length flash attention.

    Attributes:
        key_places: The row indices of all sequences' keys, concatenated.
        offsets: The cumulative lengths of the sequences' queries and of their keys.
        longest: The maximum number of queries and of keys in one sequence.
    """

    key_places: Tensor
    offsets: tuple[Tensor, Tensor]
    longest: tuple[int, int]


class VarlenAttention(TreeAttention):
    """Tree attention that passes each run to flash attention as one sequence.

    The queries are the run's own tokens, and the keys are its ancestors followed by its own tokens. Flash attention
    aligns the causal mask with the last key, which is correct for tokens that continue a prefix.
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
            return "it attends bidirectionally within images, which flash attention's masks cannot express"
        if (width := query.size(-1)) != value.size(-1) or width % 8 or width > 256:
            return "flash attention does not support its head size"
        return None

    @torch.compiler.disable  # its shapes depend on the tree
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if options.chunk not in self._sequences:
            self._sequences[options.chunk] = self._laid_out(options.chunk)
        # Each run copies its ancestors' keys. Saving the copies for the backward pass would undo the memory saving.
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
        normalizer = normalizer.detach().T  # torch returns `[heads, tokens]`
        if query.requires_grad or key.requires_grad:
            # torch's log-sum-exp has no gradient. The mean score under fixed attention weights has the same gradient.
            mean_key = attend(query.detach(), key.detach(), key)
            mean_score = (query.float() * mean_key).sum(-1) * options.scale
            normalizer = normalizer + (mean_score - mean_score.detach())
        return apply_sinks(output, normalizer, options.sinks)[None]

    def _laid_out(self, chunk: int | None) -> _Sequences:
        queries, places = zip(*_pieces(self._tree, chunk), strict=True)
        keys = tuple(map(len, places))
        offsets = self._offsets(queries), self._offsets(keys)
        return _Sequences(index_tensor(np.concatenate(places), self._device), offsets, (max(queries), max(keys)))

    def _offsets(self, counts: tuple[int, ...]) -> Tensor:
        return index_tensor(np.cumsum([0, *counts]), self._device).int()


def _pieces(tree: PrefixTree, chunk: int | None) -> Iterator[tuple[int, Integers]]:
    """Split each run at chunk boundaries, and yield each part's number of queries and the row indices of its keys."""
    for run in tree.runs:
        size = chunk or len(run.places)
        for start, stop in pairwise([*range(run.depth - run.depth % size, len(run.places), size), len(run.places)]):
            yield stop - max(start, run.depth), run.places[start:stop]
