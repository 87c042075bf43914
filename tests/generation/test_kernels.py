"""The kernels of decoding that run on any device."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.attention import illustrated_sequences, paged_error, prefill_error, reused, with_sinks
from umbel.kernels.attention import AttentionOptions
from umbel.kernels.draw import draw
from umbel.kernels.kv_pool import Pool
from umbel.kernels.paged_plain import PagedAttention, Segments

MEMBERS = st.tuples(st.integers(0, 40), st.lists(st.none() | st.integers(0, 40), max_size=4)).map(
    lambda m: [m[0], *m[1]]
)
GROUPS = st.lists(st.tuples(st.lists(st.integers(1, 16), max_size=4), MEMBERS), min_size=1, max_size=3)


@given(GROUPS, st.sampled_from([None, 1, 20]), st.sampled_from([None, 1.5]), st.sampled_from([(2, 2), (6, 2), (7, 1)]))
def test_paged_attention_is_attention_over_each_rows_past(groups, window, softcap, heads):
    assert paged_error(PagedAttention, groups, AttentionOptions(0.3, window, softcap), heads, (12, 6), page=16) < 1e-5


@given(GROUPS, st.sampled_from([None, 20]), st.sampled_from([None, 1, 7, 32]), st.booleans())
def test_a_step_with_chunks_and_sinks(groups, window, chunk, sinks):
    options = AttentionOptions(0.3, window, chunk=chunk, two_way=True)
    assert paged_error(PagedAttention, groups, with_sinks(options, 6) if sinks else options, (6, 2), page=16) < 1e-5


LAYERS = st.builds(
    AttentionOptions,
    st.just(0.3),
    window=st.sampled_from([None, 3, 20]),
    chunk=st.sampled_from([None, 3, 20]),
    sinks=st.sampled_from([None, torch.arange(4.0)]),
    two_way=st.booleans(),
    borrows_keys=st.booleans(),
)


@given(st.integers(0, 999), st.lists(LAYERS, min_size=1, max_size=4))
def test_a_prefill_with_images_through_layers_of_any_kind(seed, layers):
    layers = [replace(layers[0], borrows_keys=False), *layers[1:]]
    assert prefill_error(PagedAttention, illustrated_sequences(seed, 2, 40), layers, page=16) < 1e-5


def test_layers_of_one_pass_may_differ_in_their_heads():
    kernel, layers = reused(PagedAttention), [AttentionOptions(0.05, window=4)]
    for heads, width in (((2, 2), 256), ((2, 1), 512), ((2, 2), 256)):
        assert prefill_error(kernel, [[1] * 6, [2] * 3], layers, heads, (width, width)) < 1e-5


def test_no_option_reads_a_value_on_the_host():
    """A meta tensor has no value to read."""
    with torch.device("meta"):
        rows, level = torch.arange(3), Segments(*(torch.zeros(1, size, dtype=torch.long) for size in (3, 2, 3)))
        options = AttentionOptions(0.3, 5, 2.0, chunk=7, sinks=torch.zeros(2), two_way=True)
        states, pool = torch.zeros(3, 1, 2, 3, 8), Pool(*torch.zeros(2, 4, 2, 16, 8))
        assert PagedAttention(rows, rows, [level], rows)(*states, pool, options).shape == (1, 3, 2, 8)


def test_paged_attention_in_parts_and_in_bf16(monkeypatch):
    monkeypatch.setattr("umbel.kernels.paged_plain._MAX_ELEMENTS", 1)
    groups = [([64, 3], [0, 100]), ([9], [4])]
    assert paged_error(PagedAttention, groups, AttentionOptions(0.3)) < 1e-5
    assert paged_error(PagedAttention, groups, AttentionOptions(30.0), dtype=torch.bfloat16) < 4e-3


@pytest.mark.parametrize("vocabulary", [7, 512, 1500])
def test_draws_invert_the_cumulative_distribution(vocabulary):
    logits, count = torch.randn(vocabulary, generator=torch.Generator().manual_seed(0)) * 3, 4000
    uniform = (torch.arange(count) + 0.5) / count
    tokens, logprobs = draw(logits.expand(count, -1), uniform, 0.7)

    chances = (logits.double() / 0.7).softmax(-1)
    ends = chances.cumsum(0)[tokens]
    assert ((ends - chances[tokens] - 1e-5 < uniform) & (uniform < ends + 1e-5)).all()
    torch.testing.assert_close(logprobs, chances[tokens].log().float())


def test_a_barred_token_is_not_drawn_at_either_end():
    logits = torch.full((2, 1500), -torch.inf).index_fill(1, torch.tensor([600, 700, 1100]), 0.1)
    assert draw(logits, torch.tensor([2.0**-24, 1.0]), 1.0)[0].tolist() == [600, 1100]
