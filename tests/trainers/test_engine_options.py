"""Drafts and the int8 KV cache in a trainer."""

import pytest
import torch

from tests.support.models import flat, relative_error, tiny_model
from tests.support.training import assert_matches_oracle, logged, make_config, make_trainer, samples_of, train
from tests.support.vision import image_rows, vision_model, vision_processor
from umbel import MiniLLMConfig

COLD = {"temperature": 0.3, "max_completion_length": 24, "generation_kwargs": None, "max_steps": 2}


@pytest.mark.parametrize("has_images", [False, True])
def test_drafts_change_no_update(has_images):
    def run(drafts):
        parts = {"model": vision_model(), "rows": image_rows(), "extra": {"processing_class": vision_processor()}}
        return train(**parts if has_images else {}, num_draft_tokens=drafts, learning_rate=1e-3, **COLD)

    plain, drafted = run(0), run(3)
    assert (
        relative_error(*(flat(each.model.parameters()) - flat(each.start.parameters()) for each in (drafted, plain)))
        < 1e-3
    )
    assert min(logged(drafted, "sampling/tokens_per_pass")) > 1 and not logged(plain, "sampling/tokens_per_pass")


def test_drafts_under_staleness_give_the_oracles_update():
    assert_matches_oracle(train(num_draft_tokens=2, max_staleness=1, **COLD | {"max_steps": 1}))


def test_an_int8_cache_is_corrected_for_token_by_token():
    trainer = train(kv_cache_dtype="int8", loss_type="grpo", scale_rewards="none", max_completion_length=24)
    model, samples = trainer.start, samples_of(trainer.rollouts[0])

    def update(is_corrected):
        loss = 0
        for sample in samples:
            ids, count = torch.tensor([[*sample.prompt.ids, *sample.completion.ids]]), sample.completion.length
            logprobs = model(ids).logits[0, -count - 1 : -1].log_softmax(-1)[range(count), ids[0, -count:]]
            ratio = (logprobs.detach() - torch.tensor(sample.completion.logprobs)).exp() if is_corrected else 1
            loss -= (ratio * logprobs).mean() * sample.advantage / len(samples)
        return -0.03 * flat(torch.autograd.grad(loss, list(model.parameters())))

    actual = flat(trainer.model.parameters()) - flat(model.parameters())
    assert relative_error(actual, update(True)) < 1e-4 < relative_error(actual, update(False)) / 10
    assert 0 < logged(trainer, "sampling/sampling_logp_difference/mean")[0] < 0.03


def test_the_corrections_mode_follows_the_cache_unless_it_is_given():
    def mode(**options):
        return make_config(**options).vllm_importance_sampling_mode

    assert (mode(), mode(kv_cache_dtype="fp8", use_vllm=True)) == ("sequence_mask", "token_truncate")
    assert mode(kv_cache_dtype="int8", vllm_importance_sampling_mode="sequence_mask") == "sequence_mask"
    assert not make_config(MiniLLMConfig, kv_cache_dtype="int8", teacher_mixed_alpha=0.5).corrects_engine


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_draft_tokens": 2, "use_vllm": True}, "needs Umbel's engine.*vLLM"),
        ({"num_draft_tokens": 2, "generation_backend": "generate"}, "needs Umbel's engine.*generate"),
        ({"num_draft_tokens": 2, "repetition_penalty": 1.1}, "repetition_penalty"),
        ({"num_draft_tokens": -1}, "from 0 to 15"),
        ({"kv_cache_dtype": "int8", "use_vllm": True}, "such as 'fp8'"),
        ({"kv_cache_dtype": "fp8"}, "Choose from 'auto', 'int8'"),
        ({"kv_cache_dtype": "fp8", "use_vllm": True, "vllm_mode": "server"}, "--kv-cache-dtype fp8"),
        ({"kv_cache_dtype": "fp8", "use_vllm": True, "vllm_engine_kwargs": {"kv_cache_dtype": "fp8"}}, "also set"),
    ],
)
def test_options_that_cannot_take_effect_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        make_config(**options)


def test_a_model_without_the_engine_does_not_ignore_them():
    with pytest.raises(ValueError, match=r"engine does not support.*Remove `kv_cache_dtype`"):
        make_trainer(model=tiny_model("bloom-alibi"), kv_cache_dtype="int8")
