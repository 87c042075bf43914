"""A saved or merged model, loaded the ordinary way, is the one that was trained."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.support.adapters import logits
from tests.support.dpo import train_dpo
from tests.support.models import BOS, EOS, flat, relative_error, tiny_model, tiny_tokenizer
from tests.support.sft import PAIRS, make_sft, train_sft
from tests.support.training import STOP_IDS, logged, make_trainer, train, update
from umbel import ModelConfig
from umbel.report import read_record
from umbel.saving import model as writing
from umbel.saving import verify
from umbel.scripts.merge import merge_adapter

LORA = {"r": 2, "target_modules": ["q_proj", "down_proj"]}
load = AutoModelForCausalLM.from_pretrained


def lora(**options):
    return {"peft_config": LoraConfig(**LORA | options)}


def merge(run, **options):
    notes = merge_adapter(str(run), Path(f"{run}-merged"), ModelConfig(**{"dtype": "auto"} | options))
    return load(f"{run}-merged"), " ".join(notes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_loaded", [True, False])
def test_a_model_in_half_precision_keeps_its_whole_update(tmp_path, dtype, is_loaded):
    tiny_model().to(dtype).save_pretrained(tmp_path)
    options = {"optim": "adamw_torch", "learning_rate": 1e-6, "max_steps": 3}
    half = load(tmp_path) if is_loaded else str(tmp_path)
    ours = train_sft(half, **options, **({} if is_loaded else {"model_init_kwargs": {"dtype": dtype}}))
    exact = train_sft(str(tmp_path), **options)
    assert relative_error(update(ours.model, ours.start), update(exact.model, exact.start)) < 1e-3
    ours.save_model(tmp_path / "saved")
    assert torch.equal(flat(load(tmp_path / "saved").parameters()), flat(ours.model.parameters()))


def test_master_weights_can_be_turned_off():
    assert make_sft(tiny_model().bfloat16(), fp32_master_weights=False).model.dtype == torch.bfloat16


@pytest.mark.parametrize("module", ["lm_head", "embed_tokens", "norm"])
def test_a_module_that_trains_beside_an_adapter_samples_and_generates(module):
    trainer = train(model=tiny_model().bfloat16(), extra=lora(modules_to_save=[module]), bf16=True)
    assert {each.dtype for each in trainer.model.parameters()} == {torch.float32}
    assert trainer.model.generate(input_ids=torch.tensor([[3, 4]]), min_new_tokens=2, max_new_tokens=2).numel() == 4


def test_the_base_of_a_half_precision_lora_adapter_stays_as_it_is():
    adapted = get_peft_model(tiny_model().bfloat16(), LoraConfig(**LORA), autocast_adapter_dtype=False)
    kinds = {(each.requires_grad, each.dtype) for each in make_sft(adapted).model.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}


def test_a_loaded_half_precision_reference_equals_the_policy_at_first():
    trainer = train_dpo(model=tiny_model().bfloat16(), extra={"ref_model": tiny_model().bfloat16()})
    assert logged(trainer, "rewards/chosen") == pytest.approx([0], abs=1e-6)


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_saved_model_stops_where_training_did(base, tmp_path, has_adapter):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}<s>{% endfor %}"
    extra = {"processing_class": tokenizer} | (lora() if has_adapter else {})
    trainer = train(model=base, extra=extra, output_dir=tmp_path / "run", save_strategy="steps", save_steps=1)
    trainer.save_model()
    for folder in (tmp_path / "run", tmp_path / "run" / "checkpoint-1"):
        saved = merge(folder)[0] if has_adapter else load(folder)
        assert set(saved.generation_config.eos_token_id) == {EOS, BOS, *STOP_IDS}
    assert trainer.model.generation_config.eos_token_id in (EOS, [EOS])


def test_a_generation_config_that_transformers_would_not_save_is_saved(base, tmp_path):
    Path(base, "generation_config.json").write_text(json.dumps({"eos_token_id": 9, "temperature": 0.7}))
    train_sft(base, output_dir=tmp_path / "run").save_model()
    stored = json.loads((tmp_path / "run" / "generation_config.json").read_text())
    assert (stored["temperature"], set(stored["eos_token_id"])) == (0.7, {9, EOS})


def test_a_config_that_cannot_be_saved_is_refused_before_training():
    (model := tiny_model()).config.reward = print
    with pytest.raises(ValueError, match="could not be saved with its config"):
        make_sft(model)


@pytest.mark.parametrize("shard_size", ["5GB", "20KB"])
@pytest.mark.parametrize("has_adapter", [False, True])
def test_tensors_without_a_module_are_carried_over(base, tmp_path, monkeypatch, shard_size, has_adapter):
    monkeypatch.setattr(writing, "_SHARD_SIZE", shard_size)
    weights, head = load_file(f"{base}/model.safetensors"), {"mtp.fc.weight": torch.randn(4, 4)}
    save_file(weights | head, f"{base}/new", {"format": "pt"})
    Path(base, "new").replace(f"{base}/model.safetensors")
    options = {"output_dir": tmp_path / "run", "save_strategy": "steps", "save_steps": 1, "max_steps": 2}
    trainer = train_sft(base, extra=lora() if has_adapter else {}, **options)
    trainer.save_model()
    if has_adapter:
        merge(tmp_path / "run")
    for folder in ["run-merged"] if has_adapter else ["run", "run/checkpoint-1"]:
        saved = {name: each for path in (tmp_path / folder).glob("model*s") for name, each in load_file(path).items()}
        assert saved.keys() == weights.keys() | head.keys() and torch.equal(saved["mtp.fc.weight"], *head.values())
    (resumed := make_sft(base, extra=lora() if has_adapter else {}, **options)).train(tmp_path / "run" / "checkpoint-1")
    assert torch.equal(flat(resumed.model.parameters()), flat(trainer.model.parameters()))


@pytest.mark.parametrize("is_adapter_first", [True, False])
def test_a_used_folder_loads_as_the_later_model_and_keeps_the_earlier(base, tmp_path, is_adapter_first):
    trainers = []
    for has_adapter in (is_adapter_first, not is_adapter_first):
        trainers.append(train_sft(base, extra=lora() if has_adapter else {}, output_dir=tmp_path / "run"))
        trainers[-1].save_model()
        trainers[-1].save_model()
    (earlier,) = (tmp_path / "run" / "_earlier").iterdir()
    for folder, trainer in zip((earlier, tmp_path / "run"), trainers, strict=True):
        torch.testing.assert_close(logits(load(folder)), logits(trainer.model))


@pytest.mark.parametrize("role", ["model", "ref_model", "teacher_model", "adapter's base"])
def test_a_run_never_saves_over_a_model_that_it_reads(base, tmp_path, role):
    before = Path(base, "model.safetensors").read_bytes()
    get_peft_model(load(base), LoraConfig(**LORA)).save_pretrained(tmp_path / "adapter")
    model = {"model": base, "adapter's base": tmp_path / "adapter"}.get(role)
    with pytest.raises(ValueError, match="Choose another `output_dir`"):
        train(model=model, extra={} if model else {role: base}, beta=0.1, output_dir=base)
    assert Path(base, "model.safetensors").read_bytes() == before


def test_an_adapters_base_may_not_be_a_checkpoint_in_its_output_dir(base, tmp_path):
    train_sft(base, output_dir=tmp_path / "run", save_strategy="steps", save_steps=1)
    with pytest.raises(ValueError, match="Choose another `output_dir`"):
        train_sft(str(tmp_path / "run" / "checkpoint-1"), extra=lora(), output_dir=tmp_path / "run")


def test_a_model_that_would_not_load_as_it_is_replaces_nothing_and_is_kept(base, tmp_path):
    (trainer := train_sft(base, output_dir=tmp_path / "run")).save_model()
    expected = logits(trainer.model)
    torch.nn.utils.parametrizations.weight_norm(trainer.model.model.layers[1].mlp.up_proj)
    with pytest.raises(RuntimeError, match=r"not load as the one that was trained: .*layers.1.mlp.up_proj.weight"):
        trainer.save_model()
    assert len(list(tmp_path.glob("run/_unverified-*/model.safetensors"))) == 1
    torch.testing.assert_close(logits(load(tmp_path / "run")), expected)


def test_an_edited_card_stays(base, tmp_path):
    (trainer := train_sft(base, output_dir=tmp_path / "run")).save_model()
    card = tmp_path / "run" / "README.md"
    card.write_text(text := card.read_text() + "My licence.")
    for _ in range(2):
        trainer.save_model()
    assert card.read_text() == text and not (tmp_path / "run" / "_earlier").exists()


@pytest.mark.parametrize("name", ["mtp.fc.weight", "model.layers.2.eh_proj.weight"])
def test_extra_tensors_outlive_the_checkpoint_that_the_model_was_loaded_from(base, tmp_path, name):
    save_file(load_file(f"{base}/model.safetensors") | {name: torch.ones(4)}, f"{base}/new", {"format": "pt"})
    Path(base, "new").replace(f"{base}/model.safetensors")
    options = {"output_dir": tmp_path / "run", "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    train_sft(base, **options)
    (trainer := make_sft(str(tmp_path / "run" / "checkpoint-1"), max_steps=3, **options)).train(True)
    trainer.save_model()
    assert name in load_file(tmp_path / "run" / "model.safetensors")


def test_an_adapter_keeps_the_config_that_its_base_trained_with(base, tmp_path):
    rope = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0}}
    (trainer := train_sft(base, extra=lora(), model_init_kwargs=rope, output_dir=tmp_path / "run")).save_model()
    for model in (make_sft(str(tmp_path / "run")).model, merge(tmp_path / "run")[0]):
        torch.testing.assert_close(logits(model), logits(trainer.model), atol=1e-4, rtol=0)


def test_an_adapter_on_a_base_with_one_edited_embedding_is_refused(tmp_path):
    tiny_model(vocab_size=32000).save_pretrained(tmp_path)
    (model := load(tmp_path)).get_input_embeddings().weight.data[7] = 0.5
    with pytest.raises(ValueError, match=r"embed_tokens\.weight differs"):
        make_sft(model, extra=lora())
    make_sft(model, extra=lora(modules_to_save=["embed_tokens"]))


def test_the_record_of_the_best_model_has_its_step(base, tmp_path):
    options = {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1, "max_steps": 3}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
    (trainer := train_sft(base, extra={"eval_dataset": PAIRS}, output_dir=tmp_path / "run", **options)).save_model()
    record = read_record(tmp_path / "run")
    assert (record["step"], record["metrics"]["eval_loss"]) == (1, trainer.state.best_metric)


def test_verification_holds_no_matrix_of_the_layers(base, monkeypatch):
    loaded, load_causal_lm = [], verify.load_causal_lm

    def keeping(*given, **keywords):
        loaded.append(load_causal_lm(*given, **keywords))
        return loaded[0]

    monkeypatch.setattr(verify, "load_causal_lm", keeping)
    assert verify.saved_model_fault(Path(base), tiny_model(), None, {}) is None
    assert {each.untyped_storage().nbytes() for each in loaded[0].model.layers.parameters() if each.ndim > 1} == {4}
    loaded.clear()
    assert "has other values" in verify.saved_model_fault(Path(base), tiny_model(seed=1), None, {})


@pytest.mark.parametrize("again", [{}, lora()])
def test_a_notebook_cell_that_runs_twice_is_told_what_works(base, tmp_path, again):
    first = train_sft(model := load(base), extra=lora())
    with pytest.raises(ValueError, match=r"pass the earlier `trainer\.model`"):
        make_sft(model, extra=again)
    (second := train_sft(first.model)).save_model(tmp_path / "run")
    torch.testing.assert_close(logits(load(tmp_path / "run")), logits(second.model))


def test_an_adapter_on_a_base_that_is_stored_nowhere_is_refused(base):
    merged = train_sft(base, extra=lora(), learning_rate=1.0).model.merge_and_unload()
    with pytest.raises(ValueError, match=r"differs from that of .*`save_pretrained`"):
        make_sft(merged, extra=lora())
    with pytest.raises(ValueError, match="Pass an adapter such as PiSSA as `peft_config`"):
        make_sft(get_peft_model(load(base), LoraConfig(**LORA, init_lora_weights="pissa_niter_1")))


def test_a_weight_that_trains_beside_an_adapter_is_saved_or_refused(base, tmp_path):
    model = get_peft_model(load(base), LoraConfig(**LORA))
    model.get_input_embeddings().requires_grad_(True)
    train_sft(model, learning_rate=1.0).save_model(tmp_path / "run")
    torch.testing.assert_close(logits(PeftModel.from_pretrained(load(base), tmp_path / "run")), logits(model))
    model.base_model.model.model.norm.requires_grad_(True)
    with pytest.raises(ValueError, match=r"norm.weight trains, but .* `modules_to_save`"):
        train_sft(model)


def test_a_merge_keeps_a_small_update_and_says_what_bf16_would_keep(tmp_path):
    for part in (tiny_model().bfloat16(), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "base")
    options = {"optim": "adamw_torch", "learning_rate": 1e-4, "output_dir": tmp_path / "run"}
    (trainer := train_sft(str(tmp_path / "base"), extra=lora(), **options)).save_model()
    merged, notes = merge(tmp_path / "run")
    before = logits(trainer.start)
    assert (
        merged.dtype == torch.float32 and relative_error(logits(merged) - before, logits(trainer.model) - before) < 0.01
    )

    effect, left = logits(trainer.model) - before, logits(merged.bfloat16().float()) - before
    kept = (left * effect).sum() / effect.square().sum()
    reported = json.loads((tmp_path / "run-merged" / "umbel_run.json").read_text())["merge"]["kept_in_bfloat16"]
    assert kept < 0.8 and reported == pytest.approx(kept.item(), abs=0.2) and f"keeps {reported:.0%}" in notes


@pytest.mark.parametrize("bf16", [False, True])
def test_a_merge_into_another_base_is_refused(base, tmp_path, bf16):
    train_sft(base, extra=lora(), output_dir=tmp_path / "run", bf16=bf16).save_model()
    train_sft(base, output_dir=tmp_path / "sibling", learning_rate=0.1).save_model()
    with pytest.raises(ValueError, match="does not compute what it did in training"):
        merge(tmp_path / "run", model_name_or_path=str(tmp_path / "sibling"))
    assert not (tmp_path / "run-merged").exists()


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_merge_finds_the_quantization_and_the_base_in_the_record(tmp_path, monkeypatch, bits):
    pytest.importorskip("bitsandbytes")
    monkeypatch.chdir(tmp_path)
    for part in (tiny_model(hidden_size=64, intermediate_size=64), tiny_tokenizer()):
        part.save_pretrained("base")
    extra = lora() | {"quantization_config": BitsAndBytesConfig(**{bits: True}, bnb_4bit_quant_type="fp4")}
    (trainer := train_sft("base", extra=extra, output_dir="run")).save_model()
    monkeypatch.chdir(tmp_path / "run")
    trained = trainer.model.train()(input_ids=torch.tensor([[3, 9, 17, 25, 4, 8, 12, 6]])).logits
    assert relative_error(logits(merge(tmp_path / "run")[0]), trained) < 1e-3


def test_an_adapter_names_the_revision_of_its_base(base, tmp_path):
    make_trainer(model=base, extra=lora(), model_init_kwargs={"revision": "v2"}).save_model(tmp_path / "run")
    assert json.loads((tmp_path / "run" / "adapter_config.json").read_text())["revision"] == "v2"
