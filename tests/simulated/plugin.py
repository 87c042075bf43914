"""Runs tests on the simulated device: `python -m pytest -p tests.simulated.plugin`. Programs can call `stand_ins`.

The device cannot run Inductor's code, flash attention or compiled Triton, so by default plain torch stands in for each.
A test marked `compiles` has Dynamo trace its layers and FlexAttention under `aot_eager`. A test marked `interprets`
runs the Triton kernels in Triton's interpreter. Both are slow.
"""

from tests.simulated import device  # noqa: I001 - it must load before torch

import inspect
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from bitsandbytes.backends.default import ops as bitsandbytes_ops
from torch._higher_order_ops import flex_attention as flex_operator
from torch._higher_order_ops import flex_attention_backward as flex_backward_operator

from tests.kernels.stand_ins import dense_flex, dense_varlen
from umbel.kernels import compiler, paged_triton, tree_flex, tree_varlen
from umbel.kernels.head_plain import HeadKernel
from umbel.kernels.head_triton import TritonHeadKernel
from umbel.kernels.paged_plain import PagedAttention
from umbel.modeling import layer_checks


class FusedKernel(torch.autograd.Function):
    """It takes one launch each way and saves only its inputs, as the kernel that it stands in for does."""

    @staticmethod
    def forward(ctx, name, function, *inputs):
        ctx.name, ctx.function = name, function
        ctx.save_for_backward(*inputs)
        with device.one_launch(name), torch.device(inputs[0].device), torch.autocast("cuda", enabled=False):
            return function(*inputs)

    @staticmethod
    def backward(ctx, gradient, *_):
        inputs = [each if each is None else each.detach().requires_grad_() for each in ctx.saved_tensors]
        with device.one_launch(f"{ctx.name} backward"), torch.device(gradient.device), torch.enable_grad():
            output = device.native.tensors(ctx.function(*inputs))[0]
            found = iter(torch.autograd.grad(output, device.native.tensors(inputs), gradient))
        return None, None, *(each if each is None else next(found) for each in inputs)


def flex(query, key, value, capped, mask, scale, sinks, _tiles):
    assert all(each.is_cuda for each in (query, mask.kv_indices, mask.q_indices))
    return FusedKernel.apply(
        "flex", lambda *given: dense_flex(*given[:3], capped, mask, scale, given[3]), query, key, value, sinks
    )


def varlen(query, key, value, *rest, **options):
    assert all(each.is_cuda for each in (query, *rest[:2])) and query.dtype == key.dtype == value.dtype
    return FusedKernel.apply("varlen", lambda *states: dense_varlen(*states, *rest, **options), query, key, value)


def as_one_launch(name, function):
    def launch(*args, **kwargs):
        with device.one_launch(name):
            return function(*args, **kwargs)

    return launch


@contextmanager
def stand_ins(compiles=False, interprets=False):
    compile_with, dense = compiler._compiled, torch._C.DispatchKey.CompositeExplicitAutograd

    def traced(function, settings):
        return compile_with(function, replace(settings, backend="aot_eager", mode=None))

    def untraced(function, _settings):
        return lambda *args, **kwargs: (function(*args, **kwargs), True)

    patches = [
        patch.object(compiler, "_compiled", traced if compiles else untraced),
        patch.object(tree_varlen, "varlen_attn", varlen),
        patch.object(paged_triton, "_PROGRAMS", 1),  # the interpreter's time goes by the program
        patch.object(layer_checks, "_ACCELERATOR_CHECK_SEQUENCES", 3),  # dense attention over 37 is slow
    ]
    if not compiles:
        patches.append(patch.object(tree_flex, "_kernel", flex))
    for operator in (flex_operator, flex_backward_operator):
        patches.append(patch.dict(operator.py_kernels, {dense: as_one_launch("flex", operator.py_kernels[dense])}))
    plain = [(TritonHeadKernel, HeadKernel, "add"), (TritonHeadKernel, HeadKernel, "gradient")]
    plain += [(paged_triton.TritonPagedAttention, PagedAttention, "__call__")]
    for owner, source, name in [
        (bitsandbytes_ops, bitsandbytes_ops, "_dequantize_4bit_compute"),
        *plain * (not interprets),
    ]:
        function = getattr(source, name)
        function = inspect.unwrap(function) if source is owner else function  # bitsandbytes compiles it for each shape
        patches.append(patch.object(owner, name, as_one_launch(name, function)))
    with ExitStack() as stack:
        for each in patches:
            stack.enter_context(each)
        yield


@pytest.fixture(autouse=True)
def card(request):
    """The simulated card, which a test may change. It is an H100 again afterwards."""
    with stand_ins(*(bool(request.node.get_closest_marker(name)) for name in ("compiles", "interprets"))):
        yield device.card
    device.card.reset()
