"""Dense stand-ins for the attention kernels that need a GPU. Each reads the real kernel's own arguments."""

from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import patch

import torch

from tests.support.attention import naive_attention, naive_scores
from umbel.kernels.attention import AttentionOptions


def listed_blocks(counts, numbers):
    assert counts.dtype == numbers.dtype == torch.int32
    is_listed = torch.arange(numbers.size(-1)) < counts[0, 0, :, None]
    return torch.zeros_like(is_listed).scatter(1, numbers[0, 0].long(), is_listed)


def visible_by(mask):
    if not hasattr(mask, "visible"):  # all layers share one mask
        mask.visible = _visible(mask)
    return mask.visible


def _visible(mask):
    """Return the dense mask. Like the kernel, skip unlisted blocks and apply no mask in blocks listed as full."""
    some, every = (
        listed_blocks(mask.kv_num_blocks, mask.kv_indices),
        listed_blocks(mask.full_kv_num_blocks, mask.full_kv_indices),
    )
    assert not (some & every).any()
    assert torch.equal(listed_blocks(mask.q_num_blocks, mask.q_indices), some.T)  # the backward pass reads these
    assert torch.equal(listed_blocks(mask.full_q_num_blocks, mask.full_q_indices), every.T)
    places = torch.arange(len(some) * mask.BLOCK_SIZE[0])
    some, every = (
        each.repeat_interleave(mask.BLOCK_SIZE[0], 0).repeat_interleave(mask.BLOCK_SIZE[1], 1) for each in (some, every)
    )
    return (every | (some & mask.mask_mod(0, 0, places[:, None], places)))[: mask.shape[-2], : mask.shape[-1]]


def dense_flex(query, key, value, score_mod, mask, scale, sinks, _tiles=None):
    assert mask.shape[-2:] == (query.size(2), key.size(2)) and query.size(3) >= 16
    key, value = (states.float().repeat_interleave(query.size(1) // key.size(1), 1) for states in (key, value))
    visible, outputs = visible_by(mask), []
    for start in range(0, query.size(2), mask.BLOCK_SIZE[0]):  # a block at a time, without the keys that it cannot see
        rows = slice(start, start + mask.BLOCK_SIZE[0])
        seen = visible[rows].any(0).nonzero()[:, 0]
        scores = query[:, :, rows].float() @ key.index_select(2, seen).mT * scale
        scores = scores if score_mod is None else score_mod(scores, 0, 0, 0, 0)
        scores = scores.masked_fill(~visible[rows].index_select(1, seen), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:-1], 1)], dim=-1)
        outputs.append(scores.softmax(-1)[..., : len(seen)] @ value.index_select(2, seen))
    return torch.cat(outputs, dim=2).to(query.dtype)


def dense_varlen(
    query, key, value, query_offsets, key_offsets, most_queries, most_keys, *, scale, window_size, return_aux=None, **_
):
    """Compute varlen attention densely. As in torch, the log-sum-exp is `[heads, tokens]` and has no gradient."""
    assert query_offsets.dtype == key_offsets.dtype == torch.int32 and query.dtype.itemsize == 2
    assert (query_offsets.diff().max(), key_offsets.diff().max(), window_size[1]) == (most_queries, most_keys, 0)
    options = AttentionOptions(scale, window=window_size[0] + 1 or None)
    spans = zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True)
    runs = [[each.transpose(0, 1) for each in (query[a:b], key[c:d], value[c:d])] for (a, b), (c, d) in spans]
    output = torch.cat([naive_attention(*run, options) for run in runs], dim=1).transpose(0, 1).to(query.dtype)
    if return_aux is None:
        return output
    return output, torch.cat([naive_scores(*run[:2], options).logsumexp(-1) for run in runs], dim=1).float().detach()


@contextmanager
def dense_kernels():
    with (
        patch("umbel.kernels.tree_flex._kernel", dense_flex),
        patch("umbel.kernels.tree_varlen.varlen_attn", dense_varlen),
        patch("umbel.kernels.paged_triton._PROGRAMS", 1),  # the interpreter's time grows with the program count
    ):
        yield
