"""`umbel merge`: the model that it writes gives the adapter's logits."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, BitsAndBytesConfig

from tests.support.models import BOS, EOS, VOCABULARY, naive_logits, relative_error, tiny_model, tiny_tokenizer
from tests.support.training import STOP_IDS, train
from tests.support.vision import image_rows, vision_model, vision_processor
from umbel.cli import main

RELEASE = Path(__file__).parents[1] / "release" / "f96c4dd"
TOKENS = [5, 6, 9], [7, 8, 4]


def store_adapter(base="model", size=0.1, prepare=lambda model: model, loading=None, **options):
    model = prepare(AutoModelForCausalLM.from_pretrained(base, **{"dtype": torch.float32} | (loading or {})))
    model = get_peft_model(model, LoraConfig(**{"r": 2, "target_modules": ["q_proj", "down_proj"]} | options))
    torch.manual_seed(0)
    for parameter in (each for each in model.parameters() if each.requires_grad):
        parameter.data += size * torch.randn(parameter.shape)
    model.save_pretrained("adapter")
    return model.eval()


def store_base(model):
    for part in (model, tiny_tokenizer()):
        part.save_pretrained("base")
    return "base"


def merged(*flags, adapter="adapter", output="merged", loader=AutoModelForCausalLM):
    main(["merge", str(adapter), "--output_dir", str(output), *map(str, flags)])
    model, report = loader.from_pretrained(output, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"] and not hasattr(model, "peft_config")
    return model


def gap(ours, theirs):
    return relative_error(naive_logits(ours, *TOKENS), naive_logits(theirs, *TOKENS))


def resized(model):
    model.resize_token_embeddings(VOCABULARY + 3, mean_resizing=False)
    return model


@pytest.mark.parametrize(
    ("name", "options", "stays_tied"),
    [
        ("llama", {"use_dora": True, "use_rslora": True, "modules_to_save": ["lm_head", "norm"]}, False),
        ("llama-tied", {}, True),
        ("llama-tied", {"target_modules": ["lm_head"]}, False),
        ("gemma", {"target_modules": ["embed_tokens", "q_proj"]}, False),
        ("llama-tied", {"modules_to_save": ["embed_tokens"]}, False),
        ("llama-tied", {"prepare": resized, "trainable_token_indices": [5, VOCABULARY + 1]}, True),
        ("llama", {"prepare": resized}, False),
        ("qwen3-moe", {"target_parameters": ["mlp.experts.down_proj"]}, False),
    ],
)
def test_it_gives_the_adapters_logits(name, options, stays_tied, capsys):
    base = tiny_model(name)
    adapted, model = store_adapter(store_base(base), **options), merged()
    assert gap(model, adapted) < 1e-5
    assert model.config.tie_word_embeddings == (model.lm_head.weight is model.model.embed_tokens.weight) == stays_tied
    assert ("no longer tied" in capsys.readouterr().out) == (base.config.tie_word_embeddings and not stays_tied)


def test_a_run_is_merged_with_its_tokenizer_and_without_its_heads_or_other_adapters(capsys):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<s>{% endfor %}"
    extra = {"peft_config": LoraConfig(r=2), "heads": {"value": torch.nn.Linear(32, 1)}, "processing_class": tokenizer}
    trainer = train(model="model", extra=extra, output_dir="run", learning_rate=1.0)
    trainer.model.add_adapter("ref", LoraConfig(r=2, init_lora_weights=False))
    trainer.save_model()

    model = merged(adapter="run")
    assert gap(model, trainer.model) < 1e-5 < gap(model, trainer.start)
    assert AutoTokenizer.from_pretrained("merged").chat_template == tokenizer.chat_template
    assert model.generation_config.eos_token_id == [EOS, BOS, *STOP_IDS[1:]]  # BOS ends the template's turns
    assert [path.name for path in Path("merged").glob("*.safetensors")] == ["model.safetensors"]
    assert "heads are left out" in capsys.readouterr().out

    trainer.model.set_adapter("ref")
    assert gap(merged(adapter="run/ref", output="other"), trainer.model) < 1e-5
    assert AutoTokenizer.from_pretrained("other").chat_template == tokenizer.chat_template


@pytest.mark.parametrize(("size", "warns"), [(0.1, False), (1e-4, True)])
def test_it_rounds_once_to_the_bases_dtype_and_says_if_that_loses_the_adapter(size, warns, capsys):
    base = tiny_model().bfloat16()
    base.model.norm.weight.data = torch.full((32,), 1.0001)  # which the base stores more precisely
    exact = store_adapter(store_base(base), size).merge_and_unload().state_dict()
    assert merged(output="default").dtype == (torch.float32 if warns else torch.bfloat16)
    capsys.readouterr()
    assert merged("--dtype", "bfloat16").dtype == torch.bfloat16
    assert ("merge with `--dtype float32`" in capsys.readouterr().out) == warns
    for name, tensor in load_file("merged/model.safetensors").items():
        assert torch.equal(tensor, exact[name] if name == "model.norm.weight" else exact[name].bfloat16())
    whole = merged("--dtype", "float32", output="whole").state_dict()
    assert all(torch.equal(whole[name], exact[name]) for name in exact)


@pytest.mark.parametrize("is_stored_quantized", [False, True])
def test_qlora_is_merged_into_the_weights_that_it_ran_on(is_stored_quantized):
    pytest.importorskip("bitsandbytes")
    quantization = {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    base = store_base(tiny_model(hidden_size=64, intermediate_size=64))
    if is_stored_quantized:
        AutoModelForCausalLM.from_pretrained(base, **quantization).save_pretrained(base)
    adapted = store_adapter(base, loading=None if is_stored_quantized else quantization).train()
    assert gap(merged(*[] if is_stored_quantized else ["--load_in_4bit"]), adapted) < 1e-4
    assert "quantization_config" not in json.loads(Path("merged/config.json").read_text())
    assert is_stored_quantized or gap(merged(output="plain"), adapted) > 1e-2


def test_a_model_that_reads_images_keeps_its_tower_and_processor():
    processor = vision_processor("llava")
    for part in (vision_model("llava"), processor):
        part.save_pretrained("base")
    base = AutoModelForImageTextToText.from_pretrained("base", dtype=torch.float32)
    adapted = get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)).eval()
    adapted.save_pretrained("adapter")

    model = merged(loader=AutoModelForImageTextToText)
    stored = type(processor).from_pretrained("merged")
    inputs = stored(text="<image>ab", images=next(row["image"] for row in image_rows() if row.get("image")))
    inputs = inputs.convert_to_tensors("pt")
    assert stored.chat_template == processor.chat_template
    assert relative_error(model(**inputs).logits, adapted(**inputs).logits) < 1e-5
    half = merged("--dtype", "bfloat16", output="half", loader=type(base))
    assert {each.dtype for each in half.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize(
    ("run", "base", "loader"),
    [("lora", "student", AutoModelForCausalLM), ("tower-lora", "tower", AutoModelForImageTextToText)],
)
def test_the_releases_adapters_merge_into_a_base_that_has_moved(run, base, loader):
    adapter, base = RELEASE / run / "checkpoint-2", RELEASE / base
    with pytest.raises(SystemExit, match=r"is not found .* `--base_model_name_or_path`"):
        merged(adapter=adapter)
    model = merged("--base_model_name_or_path", base, adapter=adapter, loader=loader)
    assert gap(model, PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)) < 1e-5
    assert load_file("merged/model.safetensors").keys() == load_file(base / "model.safetensors").keys()


def test_a_mistake_is_named_and_leaves_the_disk_as_it_was(monkeypatch):
    def refused(words, *flags, **places):
        before = sorted(Path().rglob("*"))
        with pytest.raises(SystemExit, match=f"^Error: .*{words}"):
            merged(*flags, **places)
        assert sorted(Path().rglob("*")) == before

    def fail(*_):
        raise OSError("No space left")

    prompts = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    get_peft_model(tiny_model(), prompts).save_pretrained("run/checkpoint-1")
    store_adapter()
    refused("is not an adapter.*--use_peft", adapter="model")
    refused("Name one of run/checkpoint-1", adapter="run")
    refused("cannot be merged into weights", adapter="run/checkpoint-1")
    refused("is an adapter too", "--base_model_name_or_path", "adapter")
    for place in ("model", "adapter", "prompts.csv"):
        refused("overwrites nothing", output=place)
    for other in ({"num_hidden_layers": 1}, {"num_hidden_layers": 3}, {"hidden_size": 16}):
        refused("does not fit base", "--base_model_name_or_path", store_base(tiny_model(**other)))
    with monkeypatch.context() as patched:
        patched.setattr(type(tiny_tokenizer()), "save_pretrained", fail)
        refused("the disk is full")
    store_adapter(size=float("nan"))
    Path("merged").mkdir()
    refused("Merging changes the logits")
