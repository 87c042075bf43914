"""Ulysses attention (arXiv 2309.14509), with which each rank of a group holds only a slice of the row.

An all-to-all gives each rank the whole row for a subset of the heads. The usual kernel runs on those, and a second
all-to-all restores the slices.
"""

import math
from dataclasses import replace
from operator import index

import torch
from torch import Tensor
from transformers import PreTrainedModel

from umbel.kernels.attention import Attention, AttentionOptions
from umbel.modeling.mixers import mixers
from umbel.modeling.traits import rope_switch_length
from umbel.utils.context_group import ContextGroup


def attend_across(
    group: ContextGroup, attention: Attention, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> Tensor:
    """Run `attention` over the whole row, given this rank's slice of it, and return this rank's slice of the result."""
    size = index(group.size)  # Unlike `int`, `index` makes Dynamo specialize, which `gcd` needs in order to be traced.

    def by_rank(states: Tensor) -> Tensor:
        """Return `[ranks, tokens, features]`, with the heads that each rank attends with."""
        if (copies := size // math.gcd(index(states.size(1)), size)) > 1:  # fewer key-value heads than ranks
            states = states.repeat_interleave(copies, dim=1)
        return states[0].unflatten(0, (size, -1)).transpose(1, 2).flatten(2)

    # With one exchange for all three, a compiler cannot give one rank another order of collectives than the rest.
    parts = [by_rank(each) for each in (query, key, value)]
    rows = group.swap(torch.cat(parts, dim=2)).flatten(0, 1).split([index(each.size(2)) for each in parts], dim=1)
    query, key, value = (
        row.contiguous().unflatten(1, (-1, each.size(3))).transpose(0, 1)[None]
        for row, each in zip(rows, (query, key, value), strict=True)
    )
    del parts, rows
    if options.sinks is not None:
        options = replace(options, sinks=options.sinks[group.own_slice(len(options.sinks))])
    output = attention(query, key, value, options)
    return group.swap(output[0].unflatten(0, (size, -1))).transpose(0, 1).flatten(1, 2)[None]


def why_not_split(model: PreTrainedModel, size: int) -> str | None:
    """Return why the model's rows cannot be split over `size` ranks, as a clause that follows "because", or None."""
    config = model.config.get_text_config()
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    if uneven := [heads for layer in layers if (heads := layer.num_attention_heads) % size]:
        return f"its {uneven[0]} attention heads do not divide evenly among the ranks"
    if mixers(model):
        return "it has convolutions or recurrent layers, which need the tokens on other ranks"
    if rope_switch_length(model):
        return "its rotary frequencies depend on the length of the sequence, of which a rank sees only a part"
    return None
