"""Flex and varlen attention, which have no backward pass on a CPU, through dense stand-ins."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_block_mask

from tests.kernels.stand_ins import dense_kernels, listed_blocks
from tests.support.attention import branching_sequences, illustrated_sequences, tree_errors, with_sinks
from tests.support.memory import largest_tensor
from umbel.kernels.attention import AttentionOptions
from umbel.kernels.tree_flex import FlexAttention
from umbel.kernels.tree_varlen import VarlenAttention
from umbel.tree import PrefixTree

CPU = torch.device("cpu")
TREES = st.builds(branching_sequences, st.integers(0, 99), st.integers(2, 5), st.sampled_from([5, 100, 400]))
WINDOWS = st.sampled_from([None, 2, 129, 300])
ILLUSTRATED = st.builds(illustrated_sequences, st.integers(0, 999), st.integers(2, 3), st.sampled_from([5, 100, 400]))
CHUNKS = st.sampled_from([None, 3, 128, 300])
LONG = [[0] * 500 + [number] * 32_000 for number in range(1, 3)]


@given(TREES, WINDOWS, st.sampled_from([None, 1.5]), st.sampled_from([(16, 16), (8, 8), (24, 20)]))
def test_flex_attends_as_each_sequence_would_alone(sequences, window, softcap, widths):
    with dense_kernels():
        assert max(tree_errors(FlexAttention, sequences, AttentionOptions(0.3, window, softcap), widths=widths)) < 1e-5


@given(TREES, WINDOWS)
def test_varlen_attends_as_each_sequence_would_alone(sequences, window):
    with dense_kernels():
        assert max(tree_errors(VarlenAttention, sequences, AttentionOptions(0.3, window), dtype=torch.float16)) < 3e-3


@given(ILLUSTRATED, WINDOWS, CHUNKS, st.booleans(), st.booleans())
def test_flex_with_chunks_sinks_and_images_in_any_mix(sequences, window, chunk, two_way, sinks):
    options = AttentionOptions(0.3, window, chunk=chunk, two_way=two_way)
    with dense_kernels():
        assert max(tree_errors(FlexAttention, sequences, with_sinks(options, 2) if sinks else options, (2, 1))) < 2e-5


def test_flex_applies_no_mask_within_an_image_and_skips_other_chunks():
    flex = FlexAttention(PrefixTree([[-1] * 1024]), CPU)
    for chunk, blocks in ((None, 64), (256, 16)):
        mask = flex.block_mask(None, chunk, two_way=True)
        assert (mask.kv_num_blocks.sum(), mask.full_kv_num_blocks.sum()) == (0, blocks)


@given(TREES, WINDOWS, CHUNKS, st.booleans())
def test_varlen_with_chunks_and_sinks(sequences, window, chunk, sinks):
    options = AttentionOptions(0.3, window, chunk=chunk)
    options = with_sinks(options, 4) if sinks else options
    with dense_kernels():
        assert max(tree_errors(VarlenAttention, sequences, options, dtype=torch.float16)) < 3e-3


def test_varlen_refuses_two_way_attention():
    states = torch.zeros(2, 1, 1, 2, 16, dtype=torch.float16)
    assert VarlenAttention.refusal(*states, AttentionOptions(1.0)) is None
    assert "image" in VarlenAttention.refusal(*states, AttentionOptions(1.0, two_way=True))


@settings(max_examples=10)
@given(st.builds(branching_sequences, st.integers(0, 99), st.just(6), st.just(700)))
def test_the_blocks_are_those_that_torch_finds_by_trying_every_pair(sequences):
    ours = FlexAttention(PrefixTree(sequences), CPU).block_mask(None)
    theirs = create_block_mask(ours.mask_mod, None, None, *ours.shape[-2:], device="cpu")
    for names in (("kv_num_blocks", "kv_indices"), ("full_kv_num_blocks", "full_kv_indices")):
        assert torch.equal(*(listed_blocks(*(getattr(mask, name) for name in names)) for mask in (ours, theirs)))


@pytest.mark.parametrize(("window", "most_blocks"), [(None, 258 * 129 * 2), (1024, 504 * 10)])
def test_the_mask_of_long_completions_has_an_entry_for_each_block_not_for_each_token(window, most_blocks):
    tree = PrefixTree(LONG)
    with largest_tensor() as largest:
        mask = FlexAttention(tree, CPU).block_mask(window)
    assert largest.elements < 4 * len(tree)
    assert (mask.kv_num_blocks + mask.full_kv_num_blocks).sum() <= most_blocks


@dense_kernels()
def test_varlen_keeps_no_copy_of_a_context_for_the_backward_pass():
    tree, saved = PrefixTree([[0] * 300 + [number] * 10 for number in range(1, 21)]), []
    states = [torch.randn(1, 2, len(tree), 8, dtype=torch.float16, requires_grad=True) for _ in range(3)]
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        VarlenAttention(tree, CPU)(*states, AttentionOptions(0.3))
    assert 0 < sum(each.numel() for each in saved) <= sum(each.numel() for each in states)


def test_flex_refuses_to_run_uncompiled():
    with (
        torch.compiler.set_stance("force_eager"),
        pytest.raises(RuntimeError, match="would materialize all attention scores"),
    ):
        FlexAttention(PrefixTree([[1, 2]]), CPU)(*torch.zeros(3, 1, 1, 2, 16), AttentionOptions(1.0))
