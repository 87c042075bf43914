"""The first release loaded Qwen3.5 without its vision tower. What it stored from that still serves."""

import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.release.runs import RELEASES, make_run_by_name
from tests.support.models import flat, naive_logits, relative_error
from tests.support.training import make_trainer

RELEASE = RELEASES[0]


@pytest.fixture(autouse=True)
def beside_the_source(monkeypatch):
    monkeypatch.chdir(RELEASE)  # an adapter names its base by a relative path


@pytest.mark.filterwarnings("error:In .* was .* and now it is")
@pytest.mark.parametrize("name", ["tower-full", "tower-lora"])
def test_it_resumes_to_the_weights_that_the_release_reached_and_so_does_its_next_checkpoint(name, tmp_path):
    folder = shutil.copytree(RELEASE / name, tmp_path / name)
    expected = {
        key.replace("model.layers", "model.language_model.layers")
        .replace("model.embed", "model.language_model.embed")
        .replace("model.norm", "model.language_model.norm"): value
        for key, value in load_file(folder / "final.safetensors").items()
    }
    for checkpoint in (True, folder / "checkpoint-4"):
        trainer = make_run_by_name(name, "tower", output_dir=folder, save_strategy="steps", save_steps=4)
        start = flat(map(trainer.model.get_parameter, expected))
        tower = flat(trainer.model.get_encoder(modality="image").parameters())
        trainer.train(resume_from_checkpoint=checkpoint)

        moved = flat(map(trainer.model.get_parameter, expected)) - start
        assert relative_error(moved, flat(expected.values()) - start) < 1e-4
        assert torch.equal(flat(trainer.model.get_encoder(modality="image").parameters()), tower)


def test_its_adapter_still_applies_when_it_is_named_as_the_model():
    adapter, base = RELEASE / "tower-lora" / "checkpoint-2", AutoModelForCausalLM.from_pretrained("tower")
    plain = naive_logits(base, [5, 6], [7, 8])
    expected = naive_logits(PeftModel.from_pretrained(base, adapter), [5, 6], [7, 8])
    assert not torch.allclose(expected, plain, atol=1e-3)
    torch.testing.assert_close(naive_logits(make_trainer(model=adapter).model.eval(), [5, 6], [7, 8]), expected)
