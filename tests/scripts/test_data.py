"""`umbel data`, and the ways in which rows reach a training command."""

import json
from pathlib import Path

import datasets
import pytest
import torch

import umbel
from tests.support.chats import chat_tokenizer
from tests.support.models import flat, tiny_model
from tests.support.rows import closing_tokenizer
from tests.support.vision import picture, vision_model, vision_processor
from umbel.cli import main
from umbel.scripts import run_training

COMMON = "--model_name_or_path chat --output_dir out --use_cpu --bf16 false --report_to none --disable_tqdm true"
ONE_STEP = f"{COMMON} --max_steps 1 --optim sgd --learning_rate 0.1 --gradient_accumulation_steps 1 --save_strategy no"


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def write(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture(autouse=True)
def chat_model():
    tokenizer = chat_tokenizer()
    for part in (tiny_model(vocab_size=len(tokenizer), max_position_embeddings=1024, eos_token_id=2), tokenizer):
        part.save_pretrained("chat")


def rows_for(algorithm):
    """Their messages have different keys, which Arrow fills up with None."""
    calls = [{"type": "function", "function": {"name": "find", "arguments": each}} for each in ({"a": 1}, {"b": "x"})]
    prompts = [[say("user", "007"), say("assistant", "", tool_calls=[call]), say("tool", "7")] for call in calls]
    prompts += [[say("system", "be"), say("user", 'a, "b"\nc')], [say("user", "é")]]
    yes, no = [say("assistant", "yes")], [say("assistant", "no")]
    cells = {
        "SFT": lambda n: {"completion": yes},
        "DPO": lambda n: {"chosen": yes, "rejected": no},
        "GRPO": lambda n: {},
    }
    cells["KTO"] = lambda n: {"completion": [yes, no][n % 2], "label": bool(n % 2)}
    return [{"prompt": prompt} | cells[algorithm](number) for number, prompt in enumerate(prompts)]


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("algorithm", ["SFT", "DPO", "KTO", "GRPO"])
def test_the_same_rows_give_the_same_update_however_they_are_stored(algorithm, count):
    rows, kinds = rows_for(algorithm)[:count], [getattr(umbel, algorithm + kind) for kind in ("Trainer", "Config")]
    stored = datasets.Dataset.from_list(rows)
    stored.save_to_disk("saved"), stored.to_parquet("a.parquet"), stored.to_json("filled.jsonl"), write("a.jsonl", rows)
    datasets.DatasetDict(train=stored).save_to_disk("splits")
    Path("a.json").write_text(json.dumps(rows, indent=1))
    table = datasets.Dataset.from_list([{name: json.dumps(cell) for name, cell in row.items()} for row in rows])
    table.to_csv("a.csv"), table.to_csv("a.tsv", sep="\t")
    flags = f"{ONE_STEP} --per_device_train_batch_size {count * (4 if algorithm == 'GRPO' else 1)}"
    flags += " --reward_funcs scores.py:spread --num_generations 4 --max_completion_length 4" * (algorithm == "GRPO")
    flags += " --shuffle_dataset true" * (algorithm == "SFT")

    def weights(source, given=None):
        def build(**keywords):
            return kinds[0](**keywords | ({} if given is None else {"train_dataset": given}))

        return flat(run_training(build, kinds[1], f"{flags} {source}".split()).model.parameters())

    expected = weights("--dataset_name a.jsonl", rows)
    assert not torch.equal(expected, flat(tiny_model(vocab_size=len(chat_tokenizer())).parameters()))
    for given in (stored, stored.to_iterable_dataset()):
        assert torch.equal(weights("--dataset_name a.jsonl", given), expected), type(given)
    names = ["a.jsonl", "filled.jsonl", "a.json", "a.csv", "a.tsv", "a.parquet", "saved", "splits --dataset_streaming"]
    for source in [*(f"--dataset_name {name}" for name in names), "--datasets a.parquet"]:
        assert torch.equal(weights(source), expected), source


def test_a_mixture_in_yaml_with_rows_held_out(monkeypatch, tmp_path):
    (
        write("texts.jsonl", [{"text": "say ox"}] * 6),
        write("chats.jsonl", [{"messages": [say("user", "q"), say("assistant", "r")]}] * 4),
    )
    monkeypatch.setenv("HOME", str(tmp_path))
    mixture = [{"path": "json", "data_files": "texts.jsonl"}, {"path": "~/chats.jsonl"}]
    Path("run.yaml").write_text(json.dumps({"datasets": mixture, "test_split_size": 2}))
    trainer = run_training(umbel.SFTTrainer, umbel.SFTConfig, f"{ONE_STEP} --config ~/run.yaml".split())
    assert (len(trainer.train_dataset), len(trainer.eval_dataset)) == (
        8,
        2,
    ) and "eval_loss" in trainer.state.log_history[-2]
    with pytest.raises(SystemExit, match="`datasets` and `dataset_name` each give"):
        main(f"sft {ONE_STEP} --config run.yaml --dataset_name ~/texts.jsonl".split())


def test_verls_rows_need_no_flag_and_training_begins_with_a_summary(capsys):
    write("verl.jsonl", [{"prompt": [say("user", "q")], "reward_model": {"ground_truth": "3"}, "extra_info": {"n": 4}}])
    Path("seen.py").write_text("def reward(solution, **_):\n    print('solutions', solution)\n    return [0, 1]\n")
    flags = f"grpo {ONE_STEP} --dataset_name verl.jsonl --reward_funcs seen.py:reward --num_generations 2"
    for more, solutions in [("", "['3', '3']"), ("--solution_column extra_info.n", "[4, 4]")]:
        main(f"{flags} --per_device_train_batch_size 2 --max_completion_length 2 {more}".split())
        summary, after = capsys.readouterr().out.split("solutions")
        assert "Data: 1 row" in summary and "'extra_info'" in summary and after.startswith(f" {solutions}")


@pytest.fixture
def show(capsys):
    for weights in Path("chat").glob("*.safetensors"):
        weights.unlink()
    closing_tokenizer().save_pretrained("model")
    Path("model/model.safetensors").unlink()

    def show(arguments):
        main(f"data {arguments}".split())
        return capsys.readouterr().out

    return show


def test_it_shows_targets_and_sums_up_without_any_weights(show):
    rows = [{"instruction": "q", "output": reply, "id": 1} for reply in ("r", "r", "i" * 30)]
    write("a.jsonl", [*rows, {"instruction": "q" * 30, "output": "r"}])
    text = show("a.jsonl --model_name_or_path model --max_length 20 --system_prompt be --rows 1")
    assert "<s>s:be</s>u:q</s>a:«r</s>»" in text and "Row 1" not in text
    lines = {line[:16].strip(): line[17:] for line in text.splitlines()}
    assert (lines["Rows"], lines["Layout"], lines["Ignored columns"]) == ("4", "Alpaca", "'id'")
    assert [lines[kind].split()[0] for kind in ("Truncated", "Empty", "Duplicated")] == ["50.0%", "25.0%", "25.0%"]
    assert lines["Truncated"].endswith("rows 2, 3") and "at most 20" in lines["Tokens"] and "#" in text


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (
            "pairs.csv --trainer dpo --chosen_column better --rejected_column worse",
            ["Row 0, chosen", "say ox«owl</s>»"],
        ),
        (
            "feedback.csv --trainer kto --completion_column reply --label_column good --as_chat",
            ["Row 1, undesirable", "a:«owl</s>»"],
        ),
        (
            "prompts.csv --trainer grpo --prompt_column question --as_chat",
            ["  <s>u:say ox</s>a:\n", "'Answer' (reward functions"],
        ),
        (
            "--dataset_name prompts.csv --dataset_text_field Question --max_rows 3",
            ["s«ay yak</s>»", "the first 3 of 4"],
        ),
    ],
)
def test_it_takes_each_trainers_flags(show, arguments, expected):
    text = show(f"{arguments} --model_name_or_path model")
    assert [each for each in expected if each not in text] == []


def test_a_rows_text_cannot_act_on_the_terminal(show):
    write("a.jsonl", [{"text": "a\x1b[2J[red]b\nRows 9", "\x1b[31m": 1}])
    text = show("a.jsonl --model_name_or_path chat")
    assert "\x1b" not in text and "\\u001b[2J[red]b\n  Rows 9" in text


def test_it_counts_an_images_tokens_and_reads_an_adapters_base(show):
    vision_processor("llava").save_pretrained("seeing")
    vision_model("llava").config.save_pretrained("seeing")
    picture(1).save("a.png"), write("a.jsonl", [{"prompt": "<image>what", "completion": "ox", "image": "a.png"}])
    assert "u:[4 image tokens]what a:«ox </s>»" in show("a.jsonl --model_name_or_path seeing")
    closing_tokenizer().save_pretrained("adapter")
    Path("adapter/adapter_config.json").write_text(json.dumps({"base_model_name_or_path": "chat"}))
    assert "<s>u:say ox</s>a:" in show(
        "prompts.csv --prompt_column question --as_chat --trainer rloo --model_name_or_path adapter"
    )


def test_a_mistake_ends_it_as_it_would_end_training(show):
    write("a.jsonl", [{"prompt": "q" * 30, "completion": "r"}])
    with pytest.raises(SystemExit, match="without a training signal"):
        show("a.jsonl --model_name_or_path model --max_length 8")
    assert "Truncated        0.0%" in show("a.jsonl --model_name_or_path model --max_length None")
    write("ids.jsonl", [{"input_ids": [5, 999_999]}])
    with pytest.raises(SystemExit, match="row 0"):
        show("ids.jsonl --model_name_or_path model")
    with pytest.raises(SystemExit, match="Row 0 has no 'chosen' column"):
        show("a.jsonl --model_name_or_path model --trainer dpo")
    with pytest.raises(SystemExit, match="--model_name_or_path"):
        show("a.jsonl")
