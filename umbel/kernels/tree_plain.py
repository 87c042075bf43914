"""Attention over a prefix tree on any device, computed as a few dense blocks.

A block is a span of the row. Its keys are its own tokens and its context, which consists of its first token's
ancestors. In depth-first order, no other earlier token is an ancestor of any token in the block. With bidirectional
image attention, the keys also include the rest of the block's last image.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from umbel.kernels.attention import AttentionOptions, Sight, TreeAttention
from umbel.tree import Integers, PrefixTree
from umbel.utils.tensors import index_tensor

# Below these sizes, a call's fixed cost outweighs the masked-out work that a smaller block saves.
_CPU_BLOCK_TOKENS = 128
_ACCELERATOR_BLOCK_TOKENS = 2048
_SINK_CHANNELS = 8  # fused kernels take widths that are multiples of this
# cuDNN builds a new execution plan for each shape, and block shapes do not repeat.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.OVERRIDEABLE]


class BlockAttention(TreeAttention):
    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        super().__init__(tree, device)
        self._block_cache: dict[bool, list[_Block]] = {}
        self._places: dict[bool, Tensor] = {}

    @torch.compiler.disable  # its shapes depend on the tree
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        # Gather and split once. Slicing per block would allocate a row-sized gradient per block in the backward pass.
        blocks = self._blocks(options.two_way)
        places, key_counts = self._key_places(options.two_way), [len(block.keys) for block in blocks]
        keys, values = (states.index_select(2, places).split(key_counts, 2) for states in (key, value))
        queries = query.split([block.queries for block in blocks], 2)
        with sdpa_kernel(_WITHOUT_CUDNN):
            outputs = [
                block.attend(*states, options).transpose(1, 2)
                for block, states in zip(blocks, zip(queries, keys, values, strict=True), strict=True)
            ]
        return torch.cat(outputs, dim=1)

    def _blocks(self, two_way: bool) -> list["_Block"]:
        if two_way not in self._block_cache:
            min_tokens = _CPU_BLOCK_TOKENS if self._device.type == "cpu" else _ACCELERATOR_BLOCK_TOKENS
            spans = _merged_runs(self._tree, min_tokens)
            self._block_cache[two_way] = [_Block(self._tree, *each, two_way, self._device) for each in spans]
        return self._block_cache[two_way]

    def _key_places(self, two_way: bool) -> Tensor:
        if two_way not in self._places:
            self._places[two_way] = torch.cat([block.keys for block in self._blocks(two_way)])
        return self._places[two_way]


def _merged_runs(tree: PrefixTree, min_tokens: int) -> Iterator[tuple[Integers, range]]:
    """Yield each block's context and span. Short runs are merged into one block if they share most of their context.

    Each block keeps a copy of its context for the backward pass. To offset that copy, runs are merged up to half the
    length of the context, or up to `min_tokens` tokens if that is more.
    """
    first, *others = tree.runs
    stop = first.span.stop
    for run in others:
        limit = max(min_tokens, first.depth / 2)
        if run.span.stop - first.span.start > limit or first.depth - run.depth > limit:
            yield first.places[: first.depth], range(first.span.start, stop)
            first = run
        stop = run.span.stop
    yield first.places[: first.depth], range(first.span.start, stop)


class _Block:
    def __init__(self, tree: PrefixTree, context: Integers, span: range, two_way: bool, device: torch.device) -> None:
        places = np.arange(span.start, span.stop)
        ahead = tree.lasts[places] - places if two_way else np.zeros_like(places)
        keys = np.concatenate([context, np.arange(span.start, span.stop + ahead[-1])])
        ends, positions = tree.ends[keys], tree.positions[keys]
        self.queries, self._own = len(span), slice(len(context), len(context) + len(span))
        columns = np.stack([keys, ends, positions, np.pad(ahead, (len(context), ahead[-1]))])
        self.keys, self._ends, self._positions, self._ahead = index_tensor(columns, device)
        self._longest, self._looks_ahead = int(positions.max()) + 1, bool(ahead.any())
        self._biases: dict[tuple[Sight, torch.dtype, bool], Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        # Repeat the key heads, because grouped heads can select the math kernel, which materializes all scores.
        key, value = (states.repeat_interleave(query.size(1) // states.size(1), 1) for states in (key, value))
        if options.softcap is not None:
            scores = options.cap(query @ key.mT * options.scale) + self._bias(options.sight, query.dtype)
            if options.sinks is not None:
                scores = torch.cat([scores, options.sinks[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
            weights = scores.softmax(-1, dtype=torch.float32)[..., : len(self.keys)]
            return F.dropout(weights, options.dropout).to(value.dtype) @ value

        attend = partial(F.scaled_dot_product_attention, dropout_p=options.dropout, scale=options.scale)
        if options.sinks is not None:
            states = _with_sink_key(query, key, value, options.sinks.float() / options.scale)
            return attend(*states, self._bias(options.sight, query.dtype, has_sink=True))
        if self._effective(options.sight) == Sight() and self._longest == self.queries == len(self.keys):
            return attend(query, key, value, is_causal=True)  # the block is one whole sequence
        return attend(query, key, value, self._bias(options.sight, query.dtype))

    def _effective(self, sight: Sight) -> Sight:
        """Return `sight` without the options that do not change this block's mask."""
        window, chunk = (size if size and size < self._longest else None for size in (sight.window, sight.chunk))
        return Sight(window, chunk, sight.two_way and self._looks_ahead)

    def _bias(self, sight: Sight, dtype: torch.dtype, has_sink: bool = False) -> Tensor:
        """Return the additive `[queries, keys]` mask, which is built once and shared by all layers."""
        if (kind := (self._effective(sight), dtype, has_sink)) not in self._biases:
            queries, positions, ahead = (each[self._own, None] for each in (self.keys, self._positions, self._ahead))
            lasts = queries + sight.latest(positions, ahead) - positions
            visible = (self.keys <= lasts) & (queries < self._ends)
            visible &= self._positions >= sight.earliest(positions)
            visible = F.pad(visible, (0, 1), value=True) if has_sink else visible
            self._biases[kind] = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        return self._biases[kind]


def _with_sink_key(query: Tensor, key: Tensor, value: Tensor, products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Append a key with a zero value, whose dot product with any query equals that head's entry of `products`.

    Fused kernels do not return the softmax denominator, so the sink has to take part in the softmax as a key. It uses
    extra channels: the first holds the product in half precision, and the second holds the rounding error.
    """
    rounded = products.to(key.dtype)
    parts = torch.stack([rounded, (products - rounded).detach().to(key.dtype)], dim=-1)
    sink = F.pad(parts, (key.size(-1), _SINK_CHANNELS - 2))[None, :, None]
    key = torch.cat([F.pad(key, (0, _SINK_CHANNELS)), sink], dim=2)
    return F.pad(query, (0, _SINK_CHANNELS), value=1.0), key, F.pad(value, (0, 0, 0, 1))
