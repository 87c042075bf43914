"""A start-up check passes a correct kernel, and fails a kernel that ignores an option."""

from dataclasses import replace

import pytest
import torch

from tests.kernels.stand_ins import dense_kernels
from tests.support.models import tiny_model
from umbel.kernels.paged_plain import PagedAttention
from umbel.kernels.paged_triton import TritonPagedAttention
from umbel.kernels.tree_flex import FlexAttention
from umbel.kernels.tree_plain import BlockAttention
from umbel.kernels.tree_varlen import VarlenAttention
from umbel.losses import LogitTransform
from umbel.modeling import attention
from umbel.modeling.kernel_checks import attention_kinds, check_fused_head, check_paged_attention, check_tree_attention
from umbel.modeling.probe import UnsupportedModelError, start_up_check
from umbel.modeling.target import Target

CPU = torch.device("cpu")
TARGET = Target(CPU, torch.float16)


@pytest.fixture
def model(monkeypatch):
    """Return a model whose layers use long chunks, shared keys and their own attention sinks."""
    model, plain = tiny_model(hidden_size=64), attention.AttentionOptions

    def options(*arguments, **keywords):
        sinks = torch.nn.Parameter(torch.randn(model.config.num_attention_heads))
        return replace(plain(*arguments, **keywords), chunk=8192, sinks=sinks, borrows_keys=True)

    monkeypatch.setattr(attention, "AttentionOptions", options)
    with dense_kernels():
        yield model


def overlooking(kernel, change):
    class Wrong(kernel):
        def __call__(self, *arguments):
            return super().__call__(*arguments[:-1], change(arguments[-1]))

    return Wrong


OVERSIGHTS = {
    "chunk": lambda options: replace(options, chunk=None),
    "sinks": lambda options: replace(options, sinks=options.sinks - 100),
    "two-way": lambda options: replace(options, two_way=False),
}
TREE_OVERSIGHTS = OVERSIGHTS | {
    "gradient": lambda options: replace(options, sinks=options.sinks.detach() + options.sinks * 0)
}
PAGED_OVERSIGHTS = OVERSIGHTS | {"borrowing": lambda options: replace(options, borrows_keys=False)}


def test_layers_that_differ_only_in_their_sinks_are_one_kind(model):
    (kind,) = attention_kinds(model, TARGET)
    assert (kind.sinks, kind.options.sinks, kind.options.chunk) == (torch.float32, None, 150)


def test_right_kernels_pass_unless_they_refuse(model):
    with start_up_check():
        check_tree_attention(model, TARGET, FlexAttention, trains=True, two_way=True)
        check_tree_attention(model, TARGET, VarlenAttention, trains=True)
        check_paged_attention(model, TARGET, TritonPagedAttention, 64, two_way=True)
        check_paged_attention(model, TARGET, TritonPagedAttention, 64, is_int8=True)
    with pytest.raises(UnsupportedModelError, match="bidirectionally within images"), start_up_check():
        check_tree_attention(model, TARGET, VarlenAttention, trains=True, two_way=True)


@pytest.mark.parametrize("name", TREE_OVERSIGHTS)
def test_a_wrong_tree_kernel_fails(model, name):
    with pytest.raises(UnsupportedModelError, match="differed from the plain path"), start_up_check():
        check_tree_attention(model, TARGET, overlooking(BlockAttention, TREE_OVERSIGHTS[name]), True, two_way=True)


@pytest.mark.parametrize("name", PAGED_OVERSIGHTS)
def test_a_wrong_paged_kernel_fails(model, name):
    with pytest.raises(UnsupportedModelError, match="differed from the plain path"), start_up_check():
        check_paged_attention(model, TARGET, overlooking(PagedAttention, PAGED_OVERSIGHTS[name]), 64, two_way=True)


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(softcap=30.0)], ids=str)
def test_a_head_that_bars_nothing_fails(monkeypatch, transform):
    with start_up_check():
        check_fused_head(transform, torch.float16, CPU)
    monkeypatch.setattr("umbel.kernels.head_triton._barred", lambda _: -1)
    with pytest.raises(UnsupportedModelError, match="differed from the plain path"), start_up_check():
        check_fused_head(transform, torch.float16, CPU)
