"""The Triton kernels under Triton's interpreter, which supports fp32 and fp16."""

import pytest
import torch

from tests.support.attention import paged_error, prefill_error, reused, with_sinks
from tests.support.heads import head_errors, restricted_head_errors
from umbel.kernels.attention import AttentionOptions
from umbel.kernels.paged_plain import PagedAttention
from umbel.kernels.paged_triton import TritonPagedAttention
from umbel.losses import LogitTransform
from umbel.losses.head import FusedHead, score_head

GROUPS = [([64, 7, 64, 30], [0, None, 70]), ([], [5]), ([3], [None])]
CAPPED = LogitTransform(0.5, 3.0, 0.7)


@pytest.mark.parametrize(
    ("options", "heads", "widths"),
    [
        (AttentionOptions(0.3), (4, 2), (32, 32)),
        (AttentionOptions(0.3, window=1), (2, 1), (8, 8)),
        (AttentionOptions(0.2, window=40), (3, 1), (80, 80)),
        (AttentionOptions(0.1, window=101, softcap=1.5), (1, 1), (192, 128)),
        (AttentionOptions(0.3, chunk=70), (2, 1), (8, 8)),
        (with_sinks(AttentionOptions(0.3, window=40), 4), (4, 2), (8, 8)),
        (AttentionOptions(0.04, two_way=True), (2, 1), (512, 512)),
    ],
    ids=str,
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
@pytest.mark.parametrize("int8", [False, True])
def test_paged_attention(options, heads, widths, dtype, tolerance, int8):
    assert paged_error(TritonPagedAttention, GROUPS, options, heads, widths, dtype, int8=int8) < tolerance
    assert paged_error(PagedAttention, GROUPS, options, heads, widths, dtype, int8=int8) < tolerance


def test_a_prefill_with_images_through_layers_of_every_kind(monkeypatch):
    monkeypatch.setattr("umbel.kernels.paged_triton._PROGRAMS", 4)
    layers = [
        AttentionOptions(0.3),
        AttentionOptions(0.3, two_way=True, borrows_keys=True),
        AttentionOptions(0.3, window=20, two_way=True),
        AttentionOptions(0.3, window=20, borrows_keys=True),
        with_sinks(AttentionOptions(0.3, chunk=70, two_way=True), 2),
    ]
    sequences = [[1] * 5 + [-1] * 130 + [2] * 9, [-2] * 3 + [-3] * 4]
    assert prefill_error(TritonPagedAttention, sequences, layers, heads=(2, 1)) < 1e-5


def test_layers_of_one_pass_may_differ_in_their_heads():
    kernel, layers = reused(TritonPagedAttention), [AttentionOptions(0.05, window=4)]
    for heads, width in (((2, 2), 256), ((2, 1), 512), ((2, 2), 256)):
        assert prefill_error(kernel, [[1] * 6, [2] * 3], layers, heads, (width, width)) < 1e-5


def test_a_group_with_more_queries_than_a_tile():
    groups = [([64, 9], [*range(0, 60, 3)]), ([5], [1, 2])]
    assert paged_error(TritonPagedAttention, groups, AttentionOptions(0.3), heads=(7, 1)) < 1e-5


def test_a_context_with_more_pages_than_programs():
    assert paged_error(TritonPagedAttention, [([64, 1] * 10, [600])], AttentionOptions(0.3), heads=(2, 1)) < 1e-5


@pytest.mark.parametrize("chunk_size", [512, 2500])
@pytest.mark.parametrize(
    ("transform", "teacher", "outputs"),
    [
        (LogitTransform(), None, [0]),
        (CAPPED, None, [1]),
        (LogitTransform(2.0, None, 1.5), CAPPED, [4]),
        (CAPPED, LogitTransform(temperature=0.7), [0, 1, 4]),
        (LogitTransform(), LogitTransform(), [0, 1]),
    ],
)
def test_fused_head(transform, teacher, outputs, chunk_size):
    assert max(head_errors(FusedHead, transform, teacher, outputs, chunk_size)) < 2e-5


@pytest.mark.parametrize(("barred", "chunk_size"), [(0, 512), (1000, 512), (2048, 2500), (2499, 2499), (2500, 2500)])
@pytest.mark.parametrize(("transform", "teacher"), [(CAPPED, LogitTransform()), (LogitTransform(), CAPPED)])
def test_fused_head_with_a_barred_id(transform, teacher, barred, chunk_size):
    assert max(head_errors(FusedHead, transform, teacher, [0, 1, 4], chunk_size, barred=barred)) < 2e-5


@pytest.mark.parametrize(("transform", "beta"), [(CAPPED, 1), (LogitTransform(), 1), (LogitTransform(), 0)])
def test_fused_head_with_allowed_ids(transform, beta):
    assert max(restricted_head_errors(FusedHead, transform, beta, 1001)) < 2e-5


def test_a_barred_target_is_impossible_but_gives_no_nan():
    hidden, weight = torch.randn(3, 4, requires_grad=True), torch.randn(9, 4, requires_grad=True)
    head = FusedHead(hidden, weight, None, CAPPED, 2)
    scores = score_head(head, torch.full((3,), 2), teacher=head)
    scores.logprobs.sum().backward()
    assert not torch.cat([scores.logprobs.exp(), scores.teacher_logprobs.exp(), weight.grad[2]]).any()
    assert hidden.grad.isfinite().all()


def test_fused_head_in_half_precision():
    assert max(head_errors(FusedHead, CAPPED, CAPPED, [0, 1, 4], 1024, torch.float16)) < 5e-3


def test_equal_heads_are_exactly_0_apart_and_unasked_outputs_are_0():
    head = FusedHead(torch.randn(3, 8), torch.randn(3000, 8), None, CAPPED)
    scores = score_head(head, torch.arange(3), teacher=head, chunk_size=1024)
    assert not torch.cat([scores.reverse_kl, scores.entropy, scores.mean_logits]).any()
    assert torch.equal(scores.logprobs, scores.teacher_logprobs)
