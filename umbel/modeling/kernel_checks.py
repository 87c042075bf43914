"""Start-up checks that compare each kernel with its plain PyTorch version.

They run on the target device, in the compute dtype and at the model's own head sizes. Their inputs are random tensors,
so the model's weights do not have to be on the device.
"""

from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from umbel.kernels.attention import AttentionOptions, TreeAttention
from umbel.kernels.bitmasks import AllowedTokens
from umbel.kernels.kv_pool import Pool
from umbel.kernels.paged_plain import PagedAttention, Segments
from umbel.kernels.tree_plain import BlockAttention
from umbel.losses.head import FusedHead, Head, LogitTransform, score_head
from umbel.modeling.attention import routed_attention
from umbel.modeling.layout import TreeLayout
from umbel.modeling.probe import UnsupportedModelError, probe_sequences, require_same_values, run_probe
from umbel.modeling.target import Target
from umbel.tree import PrefixTree
from umbel.utils.tensors import index_tensor

# A model's own window, chunk size and soft cap may be too large to have any effect on a short input.
_CHECK_WINDOW, _CHECK_SOFTCAP = 150, 2.0
_CHECK_SINK = 4.0  # gives the sink about as much softmax weight as all of a query's keys together


class AttentionKind(NamedTuple):
    """The attention shapes and options that one or more of a model's layers use.

    Attributes:
        options: The options without the sinks, whose values differ from layer to layer.
        sinks: The dtype of the sinks, or None if the layers have none.
    """

    heads: int
    key_heads: int
    width: int
    value_width: int
    dtype: torch.dtype
    options: AttentionOptions
    sinks: torch.dtype | None = None

    def random_options(self, device: torch.device, trains: bool = False) -> AttentionOptions:
        if self.sinks is None:
            return self.options
        sinks = torch.randn(self.heads, device=device, dtype=self.sinks) + _CHECK_SINK
        return replace(self.options, sinks=sinks.requires_grad_(trains))

    def random_states(self, tokens: int, device: torch.device) -> list[Tensor]:
        """Return random queries, keys and values in a layer's memory layout, scaled to give unit-variance scores."""
        sizes = (self.heads, self.width), (self.key_heads, self.width), (self.key_heads, self.value_width)
        query, key, value = (torch.randn(1, tokens, *size, device=device).transpose(1, 2) for size in sizes)
        return [each.to(self.dtype) for each in (query / (self.options.scale * self.width**0.5), key, value)]


def attention_kinds(model: PreTrainedModel, target: Target, trains: bool = False) -> list[AttentionKind]:
    kinds: dict[AttentionKind, None] = {}

    def probe(model: PreTrainedModel) -> None:
        layout = TreeLayout(probe_sequences(model), model.device)

        def record(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            window, chunk = (size and min(size, _CHECK_WINDOW) for size in (options.window, options.chunk))
            shortened = replace(
                options, window=window, chunk=chunk, softcap=options.softcap and _CHECK_SOFTCAP, sinks=None
            )
            sinks = None if options.sinks is None else options.sinks.dtype
            sizes = query.size(1), key.size(1), key.size(3), value.size(3)
            kinds[AttentionKind(*sizes, target.precision or query.dtype, shortened, sinks)] = None
            return layout.attention(query, key, value, options)

        nn.Module.train(model, trains)  # reveals any dropout. `model.train` would also swap the model's kernels.
        with routed_attention(model):
            model(**layout.inputs(record))

    run_probe(model, probe)
    return list(kinds)


def _with_two_way(kinds: list[AttentionKind], two_way: bool) -> list[AttentionKind]:
    """Add a bidirectional variant of each kind if `two_way`, because a probe without images does not reveal those."""
    others = [kind._replace(options=replace(kind.options, two_way=True)) for kind in kinds if two_way]
    return list(dict.fromkeys(kinds + others))


def check_tree_attention(
    model: PreTrainedModel, target: Target, kernel: type[TreeAttention], trains: bool, two_way: bool = False
) -> None:
    """Check a tree attention kernel against `BlockAttention`.

    The test tree has full blocks, blocks with a branch inside, skipped blocks and an image that spans several blocks.
    If `two_way` is set, each kind of layer is also checked with bidirectional image attention.
    """
    tree = PrefixTree([[0] * 40 + [prompt] * 250 + [size] * size for prompt in (-1, 2) for size in (3, 70, 141)])
    for kind in _with_two_way(attention_kinds(model, target, trains), two_way):
        options = kind.random_options(target.device, trains)
        states = [each.requires_grad_(trains) for each in kind.random_states(len(tree), target.device)]
        if reason := kernel.refusal(states[0], states[2], options):
            raise UnsupportedModelError(reason)
        inputs = states if options.sinks is None else [*states, options.sinks]
        upstream = torch.randn(1, len(tree), kind.heads, kind.value_width, device=target.device, dtype=kind.dtype)
        results = []
        for each in (kernel, BlockAttention):
            with torch.set_grad_enabled(trains), torch.autocast(target.device.type, enabled=False):
                output = each(tree, target.device)(states[0], states[1], states[2], options)
                results.append([output, *(torch.autograd.grad(output, inputs, upstream) if trains else ())])
        require_same_values(results[0], results[1], kind.dtype)


def check_paged_attention(
    model: PreTrainedModel,
    target: Target,
    kernel: type[PagedAttention],
    page: int,
    two_way: bool = False,
    is_int8: bool = False,
) -> None:
    """Check a paged attention kernel against `PagedAttention`.

    Three rows share a prefix whose pages are not all full, and each row also has its own pages. If `two_way` is set,
    each kind of layer is also checked with bidirectional image attention, in which two rows attend to later tokens.
    """
    context = 2 * page + 5
    shared = [[0, 1, 2, -1]], [[2, 0, 1]], [[0, page, page + 5, context]]
    own = [[0], [1], [2]], [[3, 4], [5, 6], [7, 8]], [[context + page * number for number in range(3)]] * 3
    levels = [Segments(*(index_tensor(each, target.device) for each in level)) for level in (shared, own)]
    offsets = index_tensor([0, page - 1, page + 3], target.device)
    positions, places = context + offsets, levels[1].pages[:, 0] * page + offsets
    lasts = context + index_tensor([2 * page - 1, page - 1, page + 9], target.device)
    for kind in _with_two_way(attention_kinds(model, target), two_way):
        options = kind.random_options(target.device)
        query, key, value = kind.random_states(3, target.device)
        queries, *earlier = kind.random_states(9 * page, target.device)
        earlier[0][..., 0] = 4 * earlier[0][..., 0] + 2  # an outlier channel, which an int8 cache shifts and scales
        results = []
        for each in (kernel, PagedAttention):
            pool = Pool.like(queries, earlier[0], earlier[1], 9, page, is_int8)
            entries = pool.entries(*(states[0].transpose(0, 1) for states in earlier))
            for states, new in zip(pool.paged, entries, strict=True):
                states.copy_(new.unflatten(0, (9, page)).transpose(1, 2))
            with torch.autocast(target.device.type, enabled=False):
                output = each(positions, places, levels, lasts)(query, key, value, pool, options)
            results.append([output, *pool.paged])
        # In int8, a difference in the last bit can move a value to the next integer.
        require_same_values(results[0], results[1], torch.bfloat16 if is_int8 else kind.dtype)


def check_fused_head(transform: LogitTransform, dtype: torch.dtype, device: torch.device) -> None:
    """Check the outputs and gradients of `FusedHead` against `Head`, with and without a teacher.

    The vocabulary spans several slices, and the last slice is short. Each case also runs with a barred id, which has a
    bias that would otherwise make it the most likely token, and with a grammar's masks.
    """
    hidden, teacher_hidden = torch.randn(2, 5, 32, device=device, dtype=dtype)
    weight, targets = torch.randn(5001, 32, device=device) / 2, torch.randint(5000, (5,), device=device)
    inputs, mix = [hidden.clone().requires_grad_(), weight.clone().requires_grad_()], torch.randn(5, 5, device=device)
    transform = replace(transform, temperature=0.8)
    large_bias = torch.where(torch.arange(5001, device=device) == 5000, 20 / transform.scale, 0.0)
    few_ids = AllowedTokens.of([None, bytes(500) + b"\x0f"] * 2 + [None], 5001, device)
    targets[1::2] = 4001
    for (bias, barred, allowed), has_teacher in product(((None,) * 3, (large_bias, 5000, few_ids)), (False, True)):
        teacher = Head(teacher_hidden, weight, bias, transform, barred) if has_teacher else None
        results = []
        for kind in (FusedHead, Head):
            with torch.enable_grad():
                head = kind(inputs[0], inputs[1], bias, transform, barred, allowed)
                scores = torch.stack(score_head(head, targets, teacher, True, True, chunk_size=3072)[:5])
                results.append([scores, *torch.autograd.grad((scores * mix).sum(), inputs)])
        require_same_values(results[0], results[1], dtype)
