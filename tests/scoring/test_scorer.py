import functools
import logging
import random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import LlamaForCausalLM

from tests.support.models import (
    ARCHITECTURES,
    VOCABULARY,
    assert_scores_match,
    random_pairs,
    scored_rows,
    tiny_config,
    tiny_model,
)
from umbel.scoring import Scorer
from umbel.types import Sequence

TOKENS = st.lists(st.integers(3, 5), min_size=1, max_size=6).map(tuple)  # few ids, so that prompts often share a start


@functools.cache
def scorer_of(name):
    return Scorer(tiny_model(name), temperature=0.7)


@given(
    st.sampled_from(["llama", "gemma2-soft-caps", "gpt2-learned-positions", "bloom-alibi"]),
    st.lists(TOKENS, min_size=1, max_size=3),
    st.lists(st.tuples(st.integers(0, 2), TOKENS), min_size=1, max_size=6),
)
def test_any_pairs_score_as_they_would_alone(name, prompts, completions):
    assert_scores_match(scorer_of(name), [Sequence(prompts[n % len(prompts)], ids) for n, ids in completions], 0.7)


@pytest.mark.parametrize("name", ["llama", "mistral-window", "gemma2-soft-caps", "gpt2-learned-positions"])
def test_long_rows_that_span_many_attention_blocks(name):
    assert_scores_match(
        scorer_of(name), random_pairs(common=70, prompts=[1, 150, 40], completions=[1, 90, 160, 30]), 0.7
    )


@pytest.mark.parametrize("name", ["llama", "gpt2-learned-positions", "bloom-alibi", "mamba"])
def test_a_row_scores_the_same_beside_a_much_longer_prompt(name):
    scorer, pair = scorer_of(name), Sequence((7, 2, 8), (5, 9, 2))
    neighbour = Sequence(tuple(random.Random(0).choices(range(VOCABULARY), k=200)), (4,))
    with scorer.active():
        alone, beside = scored_rows(scorer, [pair])[0][0], scored_rows(scorer, [neighbour, pair])[0][1]
    torch.testing.assert_close(beside, alone, rtol=0, atol=1e-5)


def test_each_shared_token_is_computed_once():
    scorer, seen = scorer_of("llama"), []
    pairs = random_pairs(common=20, prompts=[5, 7], completions=[3, 4, 6])
    hook = scorer.model.get_input_embeddings().register_forward_hook(lambda _, args, __: seen.append(args[0].shape))
    with hook, scorer.active():
        scored_rows(scorer, pairs)
    assert seen == [(1, 20 + 5 + 7 + 2 * (2 + 3 + 5))]


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_half_precision_weights_take_the_same_path(name):
    scorer = Scorer(tiny_model(name).bfloat16())
    assert (scorer.shares_prompts, scorer.chunks_head) == (ARCHITECTURES[name].shares_prompts, True)


def test_an_unknown_logit_transform_falls_back_with_one_line(caplog):
    class Odd(LlamaForCausalLM):
        def forward(self, **kwargs):
            output = super().forward(**kwargs)
            output.logits = output.logits + output.logits.relu()
            return output

    with caplog.at_level(logging.WARNING, "umbel"):
        scorer = Scorer(Odd(tiny_config()).eval(), temperature=0.7)

    assert (scorer.shares_prompts, scorer.chunks_head) == (True, False)
    assert [record.getMessage().count("\n") for record in caplog.records] == [0]
    assert_scores_match(scorer, random_pairs(2, [3, 4], [2, 5]), 0.7)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_token_mixing_that_no_config_declares_is_found_by_the_probe(dtype):
    model = tiny_model().to(dtype)
    shift = torch.nn.ZeroPad2d((0, 0, 1, -1))
    model.model.layers[0].mlp.register_forward_hook(lambda _module, _args, hidden: hidden + shift(hidden) / 2)
    assert not Scorer(model).shares_prompts


def test_a_window_that_the_layers_do_not_pass_on_is_read_from_the_config():
    model = tiny_model("qwen2-window", sliding_window=100)  # longer than the probe
    model.model.layers[0].self_attn.sliding_window = None
    scorer = Scorer(model)
    assert not scorer.shares_prompts
    assert_scores_match(scorer, random_pairs(0, [150], [5, 9]), 1.0)


def test_fp32_head_under_autocast():
    model, pair = tiny_model(), Sequence((3, 4, 5), (6, 7, 8))
    hidden = []
    with model.model.norm.register_forward_hook(lambda _module, _args, output: hidden.append(output)):
        exact, rounded = Scorer(model, fp32_head=True), Scorer(model)
        with torch.autocast("cpu", torch.bfloat16), exact.active():
            ours, others = scored_rows(exact, [pair])[0][0], scored_rows(rounded, [pair])[0][0]

    expected = model.lm_head(hidden[-1][0, 2:].float()).log_softmax(-1)[range(3), pair.completion.tolist()]
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-5)
    assert (others - expected).abs().max() > 1e-4
