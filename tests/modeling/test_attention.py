import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.attention import illustrated_sequences, reused, tree_errors, with_sinks
from tests.support.models import flat, relative_error
from umbel.kernels.attention import AttentionOptions
from umbel.kernels.tree_plain import BlockAttention
from umbel.modeling.layout import TreeLayout
from umbel.types import Sequence

CPU = torch.device("cpu")


def naive_attention(layout, query, key, value, options):
    """Compute attention in float64, with one mask over the whole row."""
    length, group = query.size(2), query.size(1) // key.size(1)
    visible = torch.zeros(length, length, dtype=torch.bool)
    for places in map(torch.tensor, layout.places):
        alone = torch.ones(len(places), len(places), dtype=torch.bool).tril().triu(1 - (options.window or length))
        visible[places[:, None], places] = alone
    key, value = (states.double().repeat_interleave(group, 1) for states in (key, value))
    scores = (query.double() @ key.mT * options.scale).masked_fill(~visible, -torch.inf)
    return (scores.softmax(-1) @ value).transpose(1, 2)


def errors(shape, heads, options, dtype, value_width=16, offset=0.0):
    """Return the relative errors of the output, and of the gradients of the queries, keys and values."""
    common, prompts, completions = shape
    pairs = [
        Sequence((0,) * common + (number,) * prompt, (completion,) * completion)
        for number, prompt in enumerate(prompts, start=1)
        for completion in completions
    ]
    layout, generator = TreeLayout(pairs, CPU), torch.Generator().manual_seed(0)
    length = len(layout.tree)
    query, key, value, mix = (
        torch.randn(1, count, length, width, generator=generator)
        for count, width in zip([*heads, heads[1], heads[0]], [16, 16, value_width, value_width], strict=True)
    )
    query[..., 0] += offset
    key[..., 0] = offset  # raises every score of a row alike, which the softmax ignores
    states = [each.to(dtype).requires_grad_() for each in (query, key, value)]

    def results(output):
        return output, *torch.autograd.grad((output * mix.transpose(1, 2)).sum(), states)

    ours, naive = results(layout.attention(*states, options)), results(naive_attention(layout, *states, options))
    # The offset's own channel is left out: its true gradient is 0, and any kernel's rounding grows with it.
    return [relative_error(flat([a[..., 1:]]), flat([b[..., 1:]])) for a, b in zip(ours, naive, strict=True)]


LENGTHS = st.sampled_from([3, 40, 129, 200])
SHAPES = st.tuples(
    st.sampled_from([0, 5, 330]), st.lists(LENGTHS, min_size=1, max_size=2), st.lists(LENGTHS, min_size=1, max_size=3)
)


@given(SHAPES, st.sampled_from([(2, 2), (6, 2), (3, 1)]), st.sampled_from([None, 2, 150]), st.sampled_from([16, 8]))
def test_any_layout_attends_as_under_one_mask(shape, heads, window, value_width):
    assert max(errors(shape, heads, AttentionOptions(0.3, window), torch.float32, value_width)) < 1e-5


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("offset", [0.0, 25.0, 55.0, 250.0, 450.0])
def test_large_scores_cost_no_precision(dtype, offset):
    """The offsets give scores from 190, where neighboring bf16 values are 1 apart, to 60,000."""
    assert max(errors((20, [60, 9], [200, 70]), (6, 2), AttentionOptions(0.3), dtype, offset=offset)) < 0.015


def test_diffuse_attention_over_a_long_context_stays_precise_in_bf16():
    assert max(errors((2000, [9], [70]), (2, 1), AttentionOptions(0.02), torch.bfloat16)) < 0.015


@given(
    st.builds(illustrated_sequences, st.integers(0, 999), st.integers(2, 4), st.sampled_from([6, 60, 250])),
    st.sampled_from([None, 3, 150]),
    st.sampled_from([None, 4, 100]),
    st.booleans(),
    st.booleans(),
    st.sampled_from([(None, 16), (None, 8), (1.5, 16)]),  # equal widths, unequal widths, and a soft cap
)
def test_chunks_sinks_and_images_in_any_mix(sequences, window, chunk, two_way, sinks, path):
    options = AttentionOptions(0.3, window, path[0], chunk=chunk, two_way=two_way)
    options = with_sinks(options, 4) if sinks else options
    assert max(tree_errors(BlockAttention, sequences, options, widths=(16, path[1]))) < 2e-5


@pytest.mark.parametrize("value_width", [16, 8])
def test_an_image_longer_than_the_window_is_seen_whole(value_width):
    sequences = [[1] * 9 + [-1] * 1100 + [number] * 30 for number in (2, 3)] + [[-2] * 256]
    options = AttentionOptions(0.3, 512, two_way=True)
    assert max(tree_errors(BlockAttention, sequences, options, (2, 1), (16, value_width))) < 1e-5


@pytest.mark.parametrize(("softcap", "value_width"), [(None, 16), (None, 8), (9.0, 16)])
def test_sinks_in_fp32_beside_states_in_bf16(softcap, value_width):
    options, sequences = with_sinks(AttentionOptions(0.3, 128, softcap), 6), illustrated_sequences(0, 4, 100)
    assert max(tree_errors(BlockAttention, sequences, options, (6, 2), (16, value_width), torch.bfloat16)) < 0.02


@pytest.mark.parametrize("value_width", [16, 8])
def test_layers_of_one_pass_may_differ_in_every_option(value_width):
    sequences, kernel = illustrated_sequences(3, 4, 200), reused(BlockAttention)
    for options, heads in [
        (AttentionOptions(0.3), (2, 1)),
        (AttentionOptions(0.3, two_way=True), (2, 2)),
        (AttentionOptions(0.3, 50, two_way=True), (2, 1)),
        (AttentionOptions(0.3, chunk=50), (2, 2)),
        (with_sinks(AttentionOptions(0.3, 50), 2), (2, 1)),
        (AttentionOptions(0.3, 50, borrows_keys=True), (2, 1)),
    ]:
        assert max(tree_errors(kernel, sequences, options, heads, (16, value_width))) < 1e-5
