"""The model that trains is the one that was named."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, modeling_utils

from tests.support.feedback import FEEDBACK, make_kto, naive_rows, naive_step
from tests.support.models import naive_logits, relative_error, tiny_model, tiny_tokenizer
from tests.support.training import logged, make_trainer, train

LORA = {"target_modules": ["q_proj", "v_proj"], "r": 4}


def logits(model):
    return naive_logits(model.eval(), [5, 6], [7, 8])


@pytest.fixture
def base(tmp_path):
    for part in (tiny_model(hidden_size=64, intermediate_size=64), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


@pytest.fixture
def warm(base, tmp_path):
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), LoraConfig(**LORA, init_lora_weights=False))
    model.save_pretrained(tmp_path / "warm")
    return model


@pytest.mark.parametrize("peft_config", [None, LoraConfig(**LORA)])
def test_a_stored_adapter_goes_on_training(warm, base, tmp_path, peft_config):
    trainer = train(model=tmp_path / "warm", extra={"peft_config": peft_config, "processing_class": None}, beta=0.1)
    torch.testing.assert_close(logits(trainer.start), logits(warm))
    assert logged(trainer, "kl") == pytest.approx([0], abs=1e-6) and not torch.equal(
        logits(trainer.model), logits(warm)
    )

    trainer.save_model(tmp_path / "next")
    saved = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "next")
    torch.testing.assert_close(logits(saved), logits(trainer.model))


def test_a_config_of_another_shape_is_not_ignored_in_silence(warm, tmp_path):
    with pytest.warns(UserWarning, match=r"\['r'\] have no effect"):
        make_trainer(model=tmp_path / "warm", extra={"peft_config": LoraConfig(**LORA | {"r": 2})})
    with pytest.raises(ValueError, match="already has an adapter"):
        make_trainer(model=AutoModelForCausalLM.from_pretrained(tmp_path / "warm"), extra={"peft_config": LoraConfig()})


def test_an_adapter_with_added_tokens_and_a_config_beside_it(base, tmp_path):
    (model := AutoModelForCausalLM.from_pretrained(base)).resize_token_embeddings(40)
    model = get_peft_model(model, LoraConfig(**LORA, init_lora_weights=False))
    for part in (model, model.config):
        part.save_pretrained(tmp_path / "grown")
    torch.testing.assert_close(logits(make_trainer(model=tmp_path / "grown").model), logits(model))


def test_a_reference_and_a_teacher_by_name_keep_their_adapters(warm, base, tmp_path):
    extra = {"ref_model": tmp_path / "warm", "teacher_model": tmp_path / "warm"}
    trainer = make_trainer(model=base, extra=extra, beta=0.1)
    for model in (trainer.ref_model, trainer.teacher_model):
        torch.testing.assert_close(logits(model), logits(warm))


@pytest.mark.parametrize("bits", ["load_in_8bit", "load_in_4bit"])
def test_a_quantised_policy_starts_as_its_reference(base, bits):
    pytest.importorskip("bitsandbytes")

    def extra():
        return {"peft_config": LoraConfig(**LORA), "quantization_config": BitsAndBytesConfig(**{bits: True})}

    still = {"learning_rate": 1e-9}
    grpo, kto = make_trainer(model=base, extra=extra(), beta=0.1, **still), make_kto(base, extra=extra(), **still)
    expected = logits(AutoModelForCausalLM.from_pretrained(base, quantization_config=extra()["quantization_config"]))
    for trainer in (grpo, kto):
        trainer.train()
        assert relative_error(logits(trainer.model), expected) < 0.02
    assert logged(grpo, "kl") + logged(kto, "rewards/chosen") == pytest.approx([0, 0], abs=1e-6)


def test_4_bit_weights_that_were_repacked_for_inference_are_refused(tmp_path):
    pytest.importorskip("bitsandbytes")
    tiny_model(hidden_size=64, intermediate_size=64, num_key_value_heads=4, head_dim=16).save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=BitsAndBytesConfig(load_in_4bit=True))
    if not model.model.layers[0].mlp.up_proj.support_avx512bf16_for_cpu:
        pytest.skip("bitsandbytes does not repack on this CPU")
    with torch.no_grad():
        logits(model)
    with pytest.raises(ValueError, match="Load it again"):
        make_trainer(model=model, extra={"peft_config": LoraConfig(**LORA)})


def test_a_node_without_a_network_trains_without_hub_kernels(base, monkeypatch, caplog):
    def offline(*_, **__):
        raise ValueError("Version 2 of 'kernels-community/rotary' is not available")

    if not (model := AutoModelForCausalLM.from_pretrained(base)).use_kernels:
        pytest.skip("this version of transformers fetches no kernels by default")
    kernelize = modeling_utils.kernelize
    monkeypatch.setattr(
        "transformers.modeling_utils.kernelize",
        lambda model, **options: (kernelize if options.get("kernel_config") else offline)(model, **options),
    )
    assert [train(model=each).state.global_step for each in (model, base)] == [1, 1]
    assert caplog.text.count("without kernels from the Hub") == 1


def test_precomputed_kto_evaluates_new_rows_before_training(tmp_path):
    trainer = make_kto(rows=FEEDBACK[:4], precompute_ref_log_probs=True, output_dir=tmp_path)
    expected, _ = naive_step(trainer.model, trainer.start, trainer.args, naive_rows(FEEDBACK[4:]))
    assert trainer.evaluate(FEEDBACK[4:])["eval_loss"] == pytest.approx(expected.item(), rel=1e-4)
    assert trainer.model.model_tags == ["umbel", "kto"]
