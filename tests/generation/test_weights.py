"""What is sent to vLLM. None of this needs it installed."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

from tests.support.models import tiny_model
from umbel.generation.vllm import weights
from umbel.generation.vllm.weights import Weights, fingerprint, require_sendable


@pytest.mark.parametrize("name", ["llama", "llama-tied", "mixtral", "qwen3-moe", "gpt-neox", "gemma3-window"])
def test_they_are_the_tensors_of_a_checkpoint(name, tmp_path, monkeypatch):
    model = tiny_model(name)
    model.save_pretrained(tmp_path)
    monkeypatch.setattr(weights, "_SHARD_BYTES", 10_000)
    Weights(model, torch.float32).save(tmp_path / "sent")
    shards = [load_file(path) for path in (tmp_path / "sent").iterdir()]

    assert len(shards) > 2
    sent = {key: tensor for shard in shards for key, tensor in shard.items()}
    torch.testing.assert_close(sent, load_file(tmp_path / "model.safetensors"), rtol=0, atol=0)


def test_lora_is_merged_and_a_bf16_base_stays_bit_identical():
    config = LoraConfig(target_modules=["q_proj", "down_proj"], r=4, init_lora_weights=False)
    model = get_peft_model(tiny_model().bfloat16(), config)
    before, merged = copy.deepcopy(model.state_dict()), copy.deepcopy(model).float().merge_and_unload().state_dict()
    for _ in range(100):
        sent = dict(Weights(model.get_base_model(), torch.float32).named_parameters())

    torch.testing.assert_close(sent, dict(merged))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_all_linear_lora_on_a_mixture_of_experts_is_merged(tmp_path):
    config = LoraConfig(target_modules="all-linear", r=4, init_lora_weights=False)
    model = get_peft_model(tiny_model("qwen3-moe"), config)
    require_sendable(model.get_base_model())
    sent = dict(Weights(model.get_base_model(), torch.float32).named_parameters())
    copy.deepcopy(model).merge_and_unload().save_pretrained(tmp_path)
    torch.testing.assert_close(sent, load_file(tmp_path / "model.safetensors"))


def test_adapters_that_cannot_be_merged_this_way_are_refused():
    with pytest.raises(NotImplementedError, match="Only plain LoRA"):
        require_sendable(
            get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj"], use_dora=True)).get_base_model()
        )


def test_the_fingerprint_sees_one_bit():
    model = tiny_model()
    before, weight = fingerprint(model), model.lm_head.weight.data
    assert fingerprint(tiny_model()) == before
    weight[3, 4] = torch.nextafter(weight[3, 4], torch.tensor(9.0))
    assert fingerprint(model) != before


def test_the_fingerprint_sees_an_adapter_being_turned_off():
    model = get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj"]))
    before = fingerprint(model.get_base_model())
    with model.disable_adapter():
        assert fingerprint(model.get_base_model()) != before
    assert fingerprint(model.get_base_model()) == before
