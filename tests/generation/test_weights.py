"""The weights that are sent to vLLM. These tests do not need vLLM."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.composites import COMPOSITES, store_composite
from tests.support.models import tiny_model
from tests.support.vision import vision_model
from umbel import EngineError
from umbel.generation.vllm import weights
from umbel.generation.vllm.served import ServedCheckpoint
from umbel.generation.vllm.weights import Weights, adapter_rank, adapts_tower, fingerprint, require_sendable

TEXT = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "pad_token_id": 0}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
TOWER = {"hidden_size": 16, "intermediate_size": 16}
WITH_A_TOWER = {
    "qwen3_5": {
        "text_config": TEXT | {"layer_types": ["linear_attention", "full_attention"]},
        "vision_config": TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 32},
    },
    "llama4": {
        "text_config": TEXT | {"intermediate_size_mlp": 32, "num_local_experts": 2},
        "vision_config": TOWER
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
        | dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16),
    },
}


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


@pytest.mark.parametrize("kind", WITH_A_TOWER)
def test_the_text_part_of_a_served_checkpoint_is_sent_by_its_names_with_the_rest(kind, tmp_path):
    whole = AutoModelForImageTextToText.from_config(AutoConfig.for_model(kind, **WITH_A_TOWER[kind]))
    whole.save_pretrained(tmp_path)
    stored, model = load_file(tmp_path / "model.safetensors"), AutoModelForCausalLM.from_pretrained(tmp_path)
    for parameter in model.parameters():
        parameter.data = parameter.data + 1
    served = ServedCheckpoint(str(tmp_path))
    sent = dict(Weights(model, torch.float32, served=served).named_parameters())

    is_text = {name: "language_model" in name or "lm_head" in name for name in stored}
    assert set(is_text.values()) == {False, True}
    torch.testing.assert_close(sent, {name: tensor + is_text[name] for name, tensor in stored.items()})
    with pytest.raises(EngineError, match="has no tensor like transformer"):
        list(Weights(tiny_model("gpt2-learned-positions"), torch.float32, served=served).named_parameters())


@pytest.mark.parametrize("kind", COMPOSITES)
def test_a_model_with_a_tower_is_sent_as_its_checkpoint(kind, tmp_path):
    model = AutoModelForImageTextToText.from_pretrained(store_composite(kind, tmp_path))
    stored = load_file(tmp_path / "model.safetensors")
    if kind == "gemma3":  # the names in the official checkpoint, which are the only ones that vLLM reads
        stored = {name.replace("vision_tower.", "vision_tower.vision_model."): each for name, each in stored.items()}
    torch.testing.assert_close(dict(Weights(model, torch.float32).named_parameters()), stored, rtol=0, atol=0)


def test_a_tower_that_was_loaded_under_its_older_name_keeps_it(tmp_path):
    model = vision_model("llava")
    model.config.save_pretrained(tmp_path)
    save_file(stored := dict(Weights(model, torch.float32).named_parameters()), tmp_path / "model.safetensors")
    loaded = AutoModelForImageTextToText.from_pretrained(tmp_path)
    assert "vision_tower.vision_model.embeddings.class_embedding" in stored
    torch.testing.assert_close(dict(Weights(loaded, torch.float32).named_parameters()), stored, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("targets", "on_tower", "rank"), [(["q_proj"], True, 4), (["up_proj"], False, 4), (["fc1"], True, None)]
)
def test_an_adapter_that_is_sent_alone_is_the_language_models(targets, on_tower, rank):
    model = get_peft_model(vision_model(), LoraConfig(target_modules=targets, r=4)).get_base_model()
    sent = dict(Weights(model, torch.float32, is_adapter=True).named_parameters())
    assert (adapts_tower(model), adapter_rank(model)) == (on_tower, rank)
    assert ["text_model" in name for name in sent] == [True] * (4 if rank else 0)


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


@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_fingerprint_reads_all_of_a_large_weight_without_copying_it(is_transposed):
    model, weight = tiny_model(), torch.zeros(4096, 1025, dtype=torch.bfloat16)
    model.lm_head.weight.data = weight.T if is_transposed else weight
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        before = fingerprint(model)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < weight.nbytes / 2
    weight[-1, -1] = 1
    assert fingerprint(model) != before
