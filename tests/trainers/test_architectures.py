"""Every architecture trains to the oracle's weights, on the path that it is meant to take."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support.models import ARCHITECTURES, tiny_model
from tests.support.training import assert_matches_oracle, train


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_update_equals_the_oracles(name):
    options = {"beta": 0.1, "temperature": 0.8, "num_iterations": 2, "max_steps": 2, "gradient_checkpointing": True}
    trainer = train(model=tiny_model(name), per_device_train_batch_size=6, gradient_accumulation_steps=2, **options)

    assert bool(trainer.fast_paths["prefix_tree"]) == ARCHITECTURES[name].shares_prompts
    assert trainer.fast_paths["chunked_head"]
    assert bool(trainer.fast_paths["engine"]) == (ARCHITECTURES[name].backend == "decoder")
    assert_matches_oracle(trainer)


@pytest.mark.parametrize(
    ("targets", "chunks_head"), [(["q_proj", "embed_tokens"], True), (["q_proj", "lm_head"], False)]
)
def test_a_trained_adapter_is_its_own_reference(targets, chunks_head):
    model = get_peft_model(tiny_model(), LoraConfig(target_modules=targets, r=4, init_lora_weights=False))
    trainer = train(model=model, beta=0.1, max_steps=2, gradient_checkpointing=True)

    assert trainer.fast_paths["prefix_tree"] and bool(trainer.fast_paths["chunked_head"]) == chunks_head
    assert trainer.state.log_history[0]["kl"] == pytest.approx(0, abs=1e-9)
    assert_matches_oracle(trainer)


def test_peft_config_trains_only_the_adapter():
    config = LoraConfig(target_modules=["q_proj", "v_proj"], r=4, task_type="CAUSAL_LM")
    trainer = train(extra={"peft_config": config}, beta=0.1, max_steps=2)

    assert_matches_oracle(trainer)
    pairs = zip(trainer.model.named_parameters(), trainer.start.parameters(), strict=True)
    assert trainer.ref_model.lm_head.weight is trainer.model.lm_head.weight
    assert all(torch.equal(now, before) for (name, now), before in pairs if "lora" not in name)


def test_a_reference_of_another_architecture():
    reference = tiny_model("bloom-alibi", seed=1)
    trainer = train(extra={"ref_model": reference}, beta=0.05)
    assert_matches_oracle(trainer, reference=reference)
