"""The fused head under Triton's interpreter, combined with the plain second pass that computes divergences."""

import pytest
import torch

from tests.support.distillation import divergence_errors
from umbel.losses import LogitTransform
from umbel.losses.head import FusedHead, score_head


@pytest.mark.parametrize(("beta", "softcap", "barred"), [(0.0, 3.0, None), (0.3, None, 20), (0.5, 3.0, 0)])
def test_the_fused_head_gives_each_divergence(beta, softcap, barred):
    assert max(divergence_errors(FusedHead, beta, 16, softcap, barred=barred)) < 1e-4


@pytest.mark.parametrize("transform", [LogitTransform(), LogitTransform(0.5, 3.0, 0.7)])
def test_the_fused_head_knows_the_likeliest_token(transform):
    hidden, weight = torch.randn(2, 10, 8, generator=torch.Generator().manual_seed(0))
    targets = ((hidden @ weight.T).argmax(-1) + torch.arange(10) % 2) % 10
    assert score_head(FusedHead(hidden, weight, None, transform), targets, chunk_size=7).is_top.tolist() == [1, 0] * 5
