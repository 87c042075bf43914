"""Attention over a prefix tree by variable-length flash attention, which needs no compiler."""

import inspect
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.utils.checkpoint import checkpoint

from umbel.kernels.attention import AttentionOptions, TreeAttention
from umbel.utils.tensors import index_tensor

# Older versions of torch take grouped heads without being told.
_GROUPED = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


class VarlenAttention(TreeAttention):
    """Each run is a sequence to flash attention: its own queries, and its ancestors' keys before its own.

    The causal mask is aligned at the ends, which is what a continuation needs.
    """

    @staticmethod
    def refusal(query: Tensor, value: Tensor, options: AttentionOptions) -> str | None:
        if query.dtype not in (torch.bfloat16, torch.float16):
            return "flash attention needs `bf16` or `fp16`"
        if options.softcap or options.dropout:
            return "its attention has a soft cap or dropout"
        if (width := query.size(-1)) != value.size(-1) or width % 8 or width > 256:
            return "flash attention does not take heads of its size"
        return None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        # Each run gets a copy of its ancestors' keys. Kept for the backward pass, those would undo the tree's saving.
        return checkpoint(self._attend, query, key, value, options, use_reentrant=False, preserve_rng_state=False)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        key, value = (states[0].transpose(0, 1).index_select(0, self._key_places) for states in (key, value))
        offsets, longest = self._sizes
        window = (options.window - 1 if options.window else -1, 0)
        keywords: dict = {"scale": options.scale, "window_size": window, **_GROUPED}
        output = varlen_attn(query[0].transpose(0, 1).contiguous(), key, value, *offsets, *longest, **keywords)
        assert isinstance(output, Tensor)
        return output[None]

    @cached_property
    def _key_places(self) -> Tensor:
        return index_tensor(np.concatenate([run.places for run in self._tree.runs]), self._device)

    @cached_property
    def _sizes(self) -> tuple[tuple[Tensor, Tensor], tuple[int, int]]:
        """Where each run's queries and keys begin, and the most of each."""
        queries, keys = zip(*((len(run.span), len(run.places)) for run in self._tree.runs), strict=True)
        return (self._offsets(queries), self._offsets(keys)), (max(queries), max(keys))

    def _offsets(self, counts: tuple[int, ...]) -> Tensor:
        return index_tensor(np.cumsum([0, *counts]), self._device).int()
