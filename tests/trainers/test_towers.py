"""A checkpoint with a vision tower, given by name and trained on text."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from tests.support.composites import COMPOSITES, store_composite
from tests.support.models import flat, naive_logits, tiny_model
from tests.support.training import make_trainer, train
from umbel.trainers.checkpoints.inputs import data_summary
from umbel.utils.models import load_causal_lm


def logits(model):
    return naive_logits(model.eval(), [5, 6], [7, 8])


def described(folder):
    names = load_file(Path(folder, "model.safetensors")).keys()
    return json.loads(Path(folder, "config.json").read_text())["architectures"], names


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("kind", COMPOSITES)
def test_it_is_saved_as_the_class_that_it_declares(kind, tmp_path):
    trainer = train(model=(source := store_composite(kind, tmp_path / "source")))
    trainer.save_model(tmp_path / "saved")
    assert described(tmp_path / "saved") == described(source)
    torch.testing.assert_close(logits(load_causal_lm(str(tmp_path / "saved"), {})), logits(trainer.model))


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        *((kind, targets) for kind in ("qwen3_5", "llama4", "gemma4") for targets in (["q_proj"], "all-linear")),
        ("mistral3", None),
    ],
    ids=str,
)
def test_a_saved_adapter_changes_the_source_model(kind, targets, tmp_path):
    source = store_composite(kind, tmp_path / "source")
    trainer = train(model=source, extra={"peft_config": LoraConfig(target_modules=targets)}, learning_rate=0.3)
    trainer.save_model(tmp_path / "saved")
    plain = logits(base := AutoModelForImageTextToText.from_pretrained(source))
    for loaded in (PeftModel.from_pretrained(base, tmp_path / "saved"), make_trainer(model=tmp_path / "saved").model):
        assert type(loaded.get_base_model()) is type(base)
        torch.testing.assert_close(logits(loaded), logits(trainer.model))
    assert not torch.allclose(logits(trainer.model), plain, atol=1e-4)


@pytest.mark.parametrize(
    ("kind", "declared", "expected"),
    [
        ("qwen3_5", None, "Qwen3_5ForCausalLM"),
        ("qwen3_5", ["Qwen3_5Model"], "Qwen3_5ForCausalLM"),
        ("mistral3", None, "Mistral3ForConditionalGeneration"),
    ],
)
def test_one_that_declares_no_class_with_a_head_loads_as_a_language_model(kind, declared, expected, tmp_path):
    edit_config(source := store_composite(kind, tmp_path), architectures=declared)
    assert type(load_causal_lm(source, {})).__name__ == expected


def test_mxfp4_experts_are_dequantised_so_that_they_train(tmp_path):
    tiny_model("gpt-oss-sinks", intermediate_size=32).save_pretrained(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        # Each byte holds the codes of 0.5 and -1, and each block's scale is 2 to the power of -2.
        weights[f"{name}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0xA1, dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full((experts, outputs, inputs // 32), 125, dtype=torch.uint8)
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})

    trainer = train(model=tmp_path)
    before, after = (each.model.layers[0].mlp.experts.down_proj for each in (trainer.start, trainer.model))
    assert before.dtype == torch.float32 and before[0, :, 0].tolist() == [0.125, -0.25] * 16
    assert not torch.equal(before, after)
    trainer.save_model(tmp_path / "saved")
    torch.testing.assert_close(logits(load_causal_lm(str(tmp_path / "saved"), {})), logits(trainer.model))


@pytest.mark.parametrize("targets", [None, "all-linear"])
@pytest.mark.parametrize(
    ("kind", "encoder", "projector"),
    [("qwen3_vl", "visual.blocks", "merger"), ("smolvlm", "vision_model", "connector")],
)
def test_a_frozen_tower_leaves_the_projector_to_train_also_after_a_resume(kind, encoder, projector, targets, tmp_path):
    def build():
        adapter = targets and LoraConfig(target_modules=targets)
        options = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "output_dir": tmp_path / "run"}
        return make_trainer(model=source, extra={"peft_config": adapter}, freeze_vision_tower=True, **options)

    source = store_composite(kind, tmp_path / "source")
    (unbroken := build()).train()
    (resumed := build()).train(tmp_path / "run" / "checkpoint-1")
    trained = [name for name, each in resumed.model.named_parameters() if each.requires_grad]
    assert any(projector in name for name in trained) and not any(encoder in name for name in trained)
    assert torch.equal(flat(resumed.model.parameters()), flat(unbroken.model.parameters()))


def test_there_must_be_a_tower_to_freeze():
    with pytest.raises(ValueError, match="LlamaForCausalLM has no image encoder"):
        make_trainer(freeze_vision_tower=True)


def test_a_resume_can_tell_that_a_picture_has_changed():
    def summary(colour):
        return data_summary([{"prompt": "count", "image": Image.new("RGB", (4, 4), colour)}])

    assert summary("red") == summary("red") != summary("blue")
