import dataclasses
import json
import random
import re

import pytest
import torch
from datasets import Dataset
from peft import AutoPeftModelForSequenceClassification, LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig, BitsAndBytesConfig

from tests.support.chats import chat_tokenizer
from tests.support.models import EOS, flat, relative_error, tiny_model, tiny_tokenizer
from tests.support.reward import (
    ROWS,
    assert_matches_reward_oracle,
    make_reward,
    naive_rewards,
    naive_step,
    tiny_classifier,
    train_reward,
)
from tests.support.rows import closing_tokenizer
from tests.support.training import forward_sizes, logged, make_trainer, train, update
from umbel import RewardConfig
from umbel.cli import main
from umbel.data.reader import Reader
from umbel.data.scored_text import DroppingLimit, PairEncoder

TRL_DEFAULTS = {
    "learning_rate": 1e-4, "logging_steps": 10, "gradient_checkpointing": True, "model_init_kwargs": None,
    "trust_remote_code": False, "chat_template_path": None, "disable_dropout": True, "dataset_num_proc": None,
    "eos_token": None, "max_length": 1024, "pad_to_multiple_of": "auto", "center_rewards_coefficient": None,
    "pad_token": None, "bf16": None,
}  # fmt: skip


def lora():
    return {"peft_config": LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")}


def turn(role, content):
    return [{"role": role, "content": content}]


def stored(folder, model=None, tokenizer=None):
    for part in (model or tiny_model(), tokenizer or tiny_tokenizer()):
        part.save_pretrained(folder)
    return str(folder)


def predicted(trainer, rows):
    return torch.tensor(trainer.predict(rows).predictions).view(-1, 2)


def as_reward(source, rows):
    """The rewards that GRPO gets from this reward model for the sides of each pair."""
    (function,) = make_trainer(rewards=source).reward_funcs
    sides = [function([row["prompt"] for row in rows], [row[side] for row in rows]) for side in ("chosen", "rejected")]
    return torch.tensor(sides).double().T


CASES = {
    "whole": dict,
    "batch-of-one": lambda: {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4},
    "cut-small": lambda: {"max_tokens_per_microbatch": 5, "gradient_checkpointing": True},
    "uncentered-stream": lambda: {
        "rows": Dataset.from_list(ROWS).to_iterable_dataset(),
        "center_rewards_coefficient": None,
    },
    "causal-model": lambda: {"model": tiny_model("llama-tied")},
    "lora": lambda: {"extra": lora()},
    "pad-is-eos": lambda: {"model": tiny_classifier(pad_token_id=EOS)},
    "padded-rows": lambda: {"model": tiny_model("bloom-alibi")},
    "experts": lambda: {"model": tiny_model("qwen3-moe")},
}


@pytest.mark.parametrize("name", CASES)
def test_the_update_and_the_metrics_are_the_oracles(name):
    trainer = train_reward(max_steps=3, **CASES[name]())
    assert_matches_reward_oracle(trainer)
    assert bool(trainer.fast_paths["prefix_tree"]) == (name != "padded-rows")
    assert update(trainer.model.score, trainer.start.score).any()


def test_the_defaults_are_trls():
    ours = {field.name: field.default for field in dataclasses.fields(RewardConfig)}
    assert {name: ours[name] for name in TRL_DEFAULTS} == TRL_DEFAULTS


def test_a_pairs_prompt_is_computed_once_and_there_is_no_lm_head():
    trainer = make_reward(tiny_model(), [{"prompt": "x" * 50, "chosen": "good", "rejected": "worse"}])
    with forward_sizes(trainer.model) as sizes:
        trainer.train()
    assert sizes["training"] == [50 + 5 + 6] and logged(trainer, "num_tokens")[0] == 2 * 50 + 11
    assert not any("lm_head" in name for name in trainer.model.state_dict())


def test_sides_need_no_common_prompt_and_get_one_eos_token():
    rows = [{"chosen": "good", "rejected": "worse"}, {"chosen": "so ab", "rejected": "so a"}]
    given = [rows[0], rows[1] | {"chosen": "so ab</s>"}]
    assert_matches_reward_oracle(train_reward(rows=given), rows)


def test_long_pairs_are_left_out_before_batching_and_in_evaluation():
    short = [row for row in ROWS if len(row["prompt"]) + max(len(row["chosen"]), len(row["rejected"])) < 18]
    with pytest.warns(UserWarning, match=f"{11 - len(short)} of the 11 training pairs are longer than 18"):
        trainer = train_reward(rows=Dataset.from_list(ROWS), max_length=18, max_steps=2)
    assert_matches_reward_oracle(trainer, short)
    output, (_, expected) = trainer.predict(ROWS), naive_step(trainer.model, short, 0.1)
    assert {name: output.metrics[f"test_{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert output.predictions == pytest.approx(naive_rewards(trainer.model, short).flatten().tolist(), abs=1e-4)


@pytest.mark.parametrize("is_chat", [False, True])
def test_the_quick_filter_admits_what_encoding_every_pair_would(is_chat, monkeypatch):
    draw, rows = random.Random(0), []

    def text(role):
        words = " ".join(draw.choices(["a", "cat", "Ü", "12"], k=draw.choice([1, 4, 12, 50])))
        return turn(role, words) if is_chat else words

    for _ in range(300):
        history = text("user") + (text("assistant") + text("user") if draw.random() < 0.3 else text("user")[:0])
        rows.append({"prompt": history, "chosen": text("assistant"), "rejected": text("assistant")})
    encoder, limit = PairEncoder(chat_tokenizer(), Reader("pairs")), DroppingLimit(RewardConfig(max_length=200), None)
    expected = [index for index, row in enumerate(rows) if limit.admits(encoder.row_samples(row, index))]
    encoded, samples = [], encoder.samples
    monkeypatch.setattr(encoder, "samples", lambda example: encoded.append(example) or samples(example))
    assert list(encoder.admitted(rows, limit)) == expected
    assert 20 < len(rows) - len(expected) < len(encoded) < len(rows) - 20


@pytest.mark.parametrize(
    ("family", "first", "second"),
    [("deepseek-v3.1", f"<think>{'so ' * 300}</think>Four.", "word " * 100), ("hermes", "Four.", "<|im_end|>" * 40)],
    ids=["reasoning that the template drops", "control tokens that are escaped"],
)
def test_the_quick_filter_drops_a_pair_that_is_longer_than_its_bare_texts_suggest(family, first, second):
    rows = [
        {"prompt": turn("user", "Sum?"), "chosen": turn("assistant", reply), "rejected": turn("assistant", "No.")}
        for reply in (first, second)
    ]
    encoder = PairEncoder(chat_tokenizer(family), Reader("pairs"))
    assert list(encoder.admitted(rows, DroppingLimit(RewardConfig(max_length=256), None))) == [0]


@pytest.mark.parametrize("adapts", [False, True])
def test_bf16_keeps_the_trained_weights_in_fp32(adapts, tmp_path):
    name = stored(tmp_path)
    half, full = (train_reward(name, extra=lora() if adapts else None, bf16=bf16) for bf16 in (True, False))
    assert {each.dtype for each in half.model.parameters() if each.requires_grad} == {torch.float32}
    assert half.model.get_input_embeddings().weight.dtype == (torch.bfloat16 if adapts else torch.float32)
    assert 0 < relative_error(update(half.model, half.start), update(full.model, full.start)) < 0.2


@pytest.mark.parametrize("adapts", [False, True])
def test_a_resumed_run_ends_with_the_same_weights(adapts, tmp_path):
    name, options = stored(tmp_path / "base"), {"max_steps": 4, "optim": "adamw_torch", "shuffle_dataset": True}
    options |= {"output_dir": tmp_path / "run", "extra": lora() if adapts else None}
    unbroken = train_reward(name, save_strategy="steps", save_steps=2, **options)
    resumed = make_reward(name, **options)
    resumed.train(tmp_path / "run" / "checkpoint-2")
    assert torch.equal(flat(resumed.model.parameters()), flat(unbroken.model.parameters()))


@pytest.mark.parametrize("adapts", [False, True])
@pytest.mark.parametrize("model_pad", [EOS, None])
def test_the_saved_model_scores_as_in_training_if_the_tokenizer_pads_with_eos(adapts, model_pad, tmp_path):
    (tokenizer := tiny_tokenizer()).pad_token = "</s>"
    name, out = stored(tmp_path / "base", tiny_model(pad_token_id=model_pad), tokenizer), str(tmp_path / "out")
    trainer = train_reward(name, extra={"processing_class": None} | (lora() if adapts else {}), output_dir=out)
    trainer.save_model()
    expected = predicted(trainer, ROWS)
    if adapts:
        loaded = AutoPeftModelForSequenceClassification.from_pretrained(out, num_labels=1)
        assert torch.allclose(naive_rewards(loaded, ROWS), expected, atol=1e-4)
        assert torch.allclose(as_reward(out, ROWS), expected, atol=1e-4)
        assert torch.allclose(predicted(make_reward(out), ROWS), expected, atol=1e-4)
        main(["merge", out, "--output_dir", out := str(tmp_path / "merged")])
    texts = [row["prompt"] + row[side] + "</s>" for row in ROWS for side in ("chosen", "rejected")]
    batch = AutoTokenizer.from_pretrained(out)(texts, padding=True, return_tensors="pt")
    scores = AutoModelForSequenceClassification.from_pretrained(out)(**batch).logits
    assert torch.allclose(scores.view(-1, 2).double(), expected, atol=1e-4)
    assert torch.allclose(as_reward(out, ROWS), expected, atol=1e-4)
    assert "lm_head.weight" not in load_file(f"{out}/model.safetensors")


def test_a_chat_is_scored_in_grpo_as_in_training(tmp_path):
    rows = [
        {"prompt": turn("user", row["prompt"])}
        | {side: turn("assistant", row[side] + "</s>") for side in row if side[0] in "cr"}
        for row in ROWS
    ]
    (template := tmp_path / "chat.jinja").write_text(closing_tokenizer().chat_template)
    trainer = train_reward(rows=rows, chat_template_path=str(template))
    trainer.save_model(out := str(tmp_path / "out"))
    implicit = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows]
    assert torch.allclose(as_reward(out, rows), predicted(trainer, implicit), atol=1e-4)
    assert AutoTokenizer.from_pretrained(out).chat_template == template.read_text()


def test_an_adapter_trains_on_4_bit_weights_and_merges(tmp_path):
    extra = lora() | {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")}
    name = stored(tmp_path / "base", tiny_model(hidden_size=64, head_dim=16, intermediate_size=64))
    trainer = train_reward(name, extra=extra, output_dir=tmp_path / "out")
    assert update(trainer.model.score, trainer.start.score).any()
    trainer.save_model()
    main(["merge", str(tmp_path / "out"), "--output_dir", str(tmp_path / "merged")])
    assert torch.allclose(as_reward(str(tmp_path / "merged"), ROWS), predicted(trainer, ROWS), atol=1e-3)


def bert():
    config = BertConfig(vocab_size=32, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, num_labels=1)
    return AutoModelForSequenceClassification.from_config(config)


REFUSED = {
    "reads in both directions": lambda folder: make_reward(stored(folder, bert())),
    "with 3 labels": lambda folder: make_reward(stored(folder, tiny_classifier(num_labels=3))),
    "with 2 labels": lambda _: make_reward(tiny_classifier(num_labels=2)),
    "has no classifier": lambda _: make_reward(tiny_model("mamba")),
    "has no classifier.*'mamba'": lambda folder: make_reward(stored(folder, tiny_model("mamba"))),
    "head frozen": lambda _: make_reward(get_peft_model(tiny_classifier(), LoraConfig())),
    "Merge it first": lambda _: make_reward(get_peft_model(tiny_model(), LoraConfig())),
    "margin of row 1 is 'wide'": lambda _: make_reward(rows=[ROWS[0], ROWS[1] | {"margin": "wide"}]),
    "All 11 pairs": lambda _: make_reward(max_length=4),
    "fewer than two tokens": lambda _: make_reward(rows=[{"chosen": "", "rejected": "no"}]),
    "reads only text": lambda _: make_reward(rows=[ROWS[0] | {"image": "cat.png"}]),
    "is left out": lambda _: make_reward(truncation_mode="keep_end"),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_cannot_train_is_refused_early(reason, tmp_path):
    with pytest.raises((ValueError, NotImplementedError), match=reason):
        REFUSED[reason](tmp_path)


def test_the_commands(tmp_path, capsys):
    (data := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    flags = ["--dataset_name", str(data), "--model_name_or_path", stored(tmp_path / "base")]
    flags += ["--output_dir", str(tmp_path / "out")]
    main(["data", "--trainer", "reward", *flags])
    assert "«</s>»" in (shown := capsys.readouterr().out) and "margin" not in shown
    main(["data", "--trainer", "reward", *flags, "--max_length", "18", "--rows", "11"])
    assert "Left out" in (shown := capsys.readouterr().out) and "truncated" not in shown.lower()
    assert re.search(r"Left out +[1-9]", shown) and re.search(r"Empty +0.0%", shown)
    with pytest.raises(SystemExit, match="0"):
        main(["reward", *flags, "--use_peft", "--dry_run", "--device_memory_gb", "24"])
    assert "Steps: 6," in (shown := capsys.readouterr().out) and "reference" not in shown
    main(["reward", *flags, "--use_peft", "--max_steps", "2", "--test_split_size", "0.3"])
    assert any(".score." in name for name in load_file(tmp_path / "out" / "adapter_model.safetensors"))
    assert "ForSequenceClassification.from_pretrained(path, num_labels=1)" in (tmp_path / "out/README.md").read_text()


def test_preferences_reach_a_policy_through_a_reward_model(tmp_path):
    def true_reward(text):
        return sum(letter in "stuvwxyz" for letter in text) / 6

    def held_out_reward(model):
        torch.manual_seed(0)
        prompts = torch.tensor([tokenizer.encode(f"say {letter}:") for letter in "mnop"] * 32)
        ids = model.generate(prompts, attention_mask=torch.ones_like(prompts), do_sample=True, max_new_tokens=6)
        return sum(map(true_reward, tokenizer.batch_decode(ids[:, -6:], skip_special_tokens=True))) / len(ids)

    draw, tokenizer, letters = random.Random(0), tiny_tokenizer(), "abcdefghijklmnopqrstuvwxyz :"
    prompts, pairs = [f"say {letter}:" for letter in "cdefghij"], []
    while len(pairs) < 640:
        low, high = sorted(("".join(draw.choices(letters, k=draw.randint(3, 6))) for _ in range(2)), key=true_reward)
        if true_reward(low) < true_reward(high):
            pairs.append({"prompt": draw.choice(prompts), "chosen": high, "rejected": low})
    adam = {"optim": "adamw_torch", "per_device_train_batch_size": 32}
    base = stored(tmp_path / "base", policy := tiny_model(initializer_range=0.02))
    train_reward(base, pairs, max_steps=20, learning_rate=3e-3, **adam).save_model(str(tmp_path / "judge"))

    before, rows = held_out_reward(policy), [{"prompt": prompt} for prompt in prompts]
    sampling = {"num_generations": 8, "max_completion_length": 6, "generation_kwargs": None}
    train(model=policy, rewards=str(tmp_path / "judge"), rows=rows, max_steps=15, learning_rate=1e-2, **adam | sampling)
    assert held_out_reward(policy) > before + 0.3
