"""Threshold-based top-k, top-p and min-p filtering, compared with their definitions."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from umbel.kernels.filters import filter_logits


def naive_kept(row, temperature, top_k, top_p, min_p, min_p_first, slack):
    """A token stays if the tokens that are strictly likelier are fewer than k, and hold less than p."""
    chances, likelier = (row.double() / temperature).softmax(-1), row > row[:, None]
    is_likely = chances >= (min_p - slack) * chances.max()
    kept = (is_likely | (not min_p_first)) & (likelier.sum(-1) < (top_k or len(row)))
    before = (likelier * chances * kept).sum(-1) / (chances * kept).sum()
    return kept & is_likely & ((before < top_p + slack) | (top_p == 1) | (row == row.max()))


@settings(max_examples=200)
@given(
    seed=st.integers(0, 999),
    dtype=st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
    centre=st.sampled_from([0.0, -30.0, 12.0]),
    temperature=st.sampled_from([0.3, 1.0, 1.7]),
    top_k=st.sampled_from([0, 1, 7, 500]),
    top_p=st.sampled_from([0.0, 0.1, 0.5, 0.9, 0.999, 1.0]),
    min_p=st.sampled_from([0.0, 0.05]),
    min_p_first=st.booleans(),
)
def test_the_kept_tokens_are_those_of_the_definition(seed, dtype, centre, **options):
    logits = (torch.randn(3, 200, generator=torch.Generator().manual_seed(seed)) * 2 + centre).to(dtype)
    logits[:, :3] = torch.tensor([-torch.inf, 0.0, -0.0]) + torch.tensor([0, centre, centre])
    result = filter_logits(logits, **options)
    for row, found in zip(logits, result, strict=True):
        fewest, most = (naive_kept(row, **options, slack=slack) & row.isfinite() for slack in (-1e-5, 1e-5))
        assert (fewest <= found.isfinite()).all() and (found.isfinite() <= most).all()
        assert torch.equal(found[found.isfinite()], row[found.isfinite()])


@pytest.mark.parametrize("top_p", [0.5, 1.0])
def test_logits_that_are_not_finite_stay_so(top_p):
    logits = torch.tensor([[1.0, torch.nan, 2.0]])
    assert filter_logits(logits, 1.0, 0, top_p, 0.1, False).isnan().any()
