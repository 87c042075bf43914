"""The Triton kernels under Triton's interpreter, which knows fp32 and fp16."""

import pytest
import torch

from tests.support.attention import paged_error
from tests.support.heads import head_errors
from umbel.kernels.attention import AttentionOptions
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
    ],
    ids=str,
)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
def test_paged_attention(options, heads, widths, dtype, tolerance):
    assert paged_error(TritonPagedAttention, GROUPS, options, heads, widths, dtype) < tolerance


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


def test_fused_head_in_half_precision():
    assert max(head_errors(FusedHead, CAPPED, CAPPED, [0, 1, 4], 1024, torch.float16)) < 5e-3


def test_equal_heads_are_exactly_0_apart_and_unasked_outputs_are_0():
    head = FusedHead(torch.randn(3, 8), torch.randn(3000, 8), None, CAPPED)
    scores = score_head(head, torch.arange(3), teacher=head, chunk_size=1024)
    assert not torch.cat([scores.reverse_kl, scores.entropy, scores.mean_logits]).any()
    assert torch.equal(scores.logprobs, scores.teacher_logprobs)
