"""A model for each kind of fault that the sweep of all architectures has found."""

import logging

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

from tests.support.models import ATTENTION, HEADS, SHARED, naive_scores, tiny_config
from tests.support.training import assert_matches_oracle, make_trainer, samples_of, train

ENCODER = HEADS | {"intermediate_size": 48, "is_decoder": True}
LONG_ROWS = [{"prompt": "say the word heron"}, {"prompt": "say the word wolverine"}]


def odd_model(model_type, **options):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHARED | options)).eval()


def assert_samples_from_its_forward(trainer):
    for sample in samples_of(trainer.rollouts[0]):
        expected = naive_scores(trainer.start, sample.prompt.ids, sample.completion.ids)[0]
        assert sample.completion.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        pytest.param("roberta", ENCODER, id="positions that do not start at 0"),
        pytest.param("moshi", ATTENTION | {"ffn_dim": 48, "sliding_window": 16}, id="a window in the cache alone"),
    ],
)
def test_sampling_follows_the_forward_where_the_cache_does_not(model_type, options):
    trainer = train(model=odd_model(model_type, **options), rows=LONG_ROWS)
    assert_samples_from_its_forward(trainer)
    assert_matches_oracle(trainer)


def test_sampling_without_a_cache_is_announced(caplog):
    with caplog.at_level(logging.WARNING, "umbel"):
        make_trainer(model=odd_model("roberta", **ENCODER))
    assert "RobertaForCausalLM samples without a cache" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_whose_logits_depend_on_the_rows_length_is_refused(dtype):
    class ByLength(LlamaForCausalLM):
        def forward(self, input_ids, **keywords):
            output = super().forward(input_ids, **keywords)
            output.logits = output.logits * input_ids.size(1)
            return output

    with pytest.raises(ValueError, match="does not sample from the policy that would be trained"):
        make_trainer(model=ByLength(tiny_config()).to(dtype))


def test_layers_that_are_built_in_the_first_pass_lose_their_dropout():
    assert_matches_oracle(train(model=odd_model("big_bird", **ENCODER)))


def test_a_model_without_checkpointing_trains_without_it():
    with pytest.warns(UserWarning, match="does not support gradient checkpointing"):
        trainer = train(model=odd_model("ctrl", n_head=4, dff=48), gradient_checkpointing=True)
    assert_matches_oracle(trainer)


def test_the_engine_serves_a_config_that_requires_a_pad_token():
    trainer = train(model=odd_model("modernbert-decoder", **HEADS, intermediate_size=48, local_attention=8))
    assert trainer.fast_paths["engine"]
    assert_samples_from_its_forward(trainer)


def test_the_engine_serves_a_forward_that_computes_every_logit():
    class EveryLogit(LlamaForCausalLM):
        def forward(self, **keywords):
            return super().forward(**keywords | {"logits_to_keep": 0})

    trainer = train(model=EveryLogit(tiny_config()))
    assert trainer.fast_paths["engine"]
    assert_samples_from_its_forward(trainer)


def test_text_trains_a_model_that_insists_on_token_types():
    class Insistent(LlamaForCausalLM):
        """As Molmo 2 does."""

        def forward(self, mm_token_type_ids=None, **keywords):
            if self.training and mm_token_type_ids is None:
                raise ValueError("`mm_token_type_ids` is required")
            assert mm_token_type_ids is None or not mm_token_type_ids.any()
            return super().forward(**keywords)

    assert_matches_oracle(train(model=Insistent(tiny_config())))
