"""Inference-only attention as a custom operator, so that a compiled decoding layer is a single graph.

The compiler sees only the operator's tensors and options. The KV cache and its page tables belong to the function that
`serving` installs, so they never cause a recompilation.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from umbel.kernels.attention import Attention, AttentionOptions

_current = threading.local()


@contextmanager
def serving(attention: Attention) -> Iterator[None]:
    """Within this context, make `attend` call `attention` in the current thread."""
    previous, _current.attention = getattr(_current, "attention", None), attention
    try:
        yield
    finally:
        _current.attention = previous


def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    if not torch.compiler.is_compiling():
        return _current.attention(query, key, value, options)
    settings = options.scale, options.window, options.softcap, options.chunk, options.borrows_keys
    return _operator(query, key, value, options.sinks, *settings)


@torch.library.custom_op("umbel::attention", mutates_args=())
def _operator(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    chunk: int | None,
    borrows_keys: bool,
) -> Tensor:
    options = AttentionOptions(scale, window, softcap, chunk=chunk, sinks=sinks, borrows_keys=borrows_keys)
    return _current.attention(query, key, value, options).contiguous()


@_operator.register_fake
def _output(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(1, query.size(2), query.size(1), value.size(3))
