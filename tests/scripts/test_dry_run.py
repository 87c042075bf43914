"""`--dry_run`, against the runs that it predicts."""

import json
import re
from pathlib import Path

import pytest
from peft import LoraConfig
from transformers import AutoConfig

from tests.support.models import tiny_tokenizer
from umbel.cli import main

GRPO = "grpo --dataset_name prompts.csv --prompt_column Question --num_generations 2 --max_completion_length 4"
REWARD = "--reward_funcs scores.py:spread"
RUNS = {
    "sft": "sft --dataset_name feedback.csv --completion_column reply --per_device_train_batch_size 3",
    "drop_last": "sft --dataset_name feedback.csv --completion_column reply --per_device_train_batch_size 3 "
    "--dataloader_drop_last",
    "dpo": "dpo --dataset_name pairs.csv --chosen_column better --rejected_column worse --num_train_epochs 1.5",
    "kto": "kto --dataset_name pairs.csv --chosen_column better --rejected_column worse --num_train_epochs 1",
    "grpo": f"{GRPO} {REWARD} --num_iterations 2 --gradient_accumulation_steps 3 --num_train_epochs 2",
    "minillm": GRPO.replace("grpo", "minillm") + " --teacher_model_name_or_path teacher --num_train_epochs 1",
}


def run(command):
    name, *flags = command.split()
    usual = "--model_name_or_path model --use_cpu --output_dir out --per_device_train_batch_size 2 --save_steps 99"
    main([name, *usual.split(), *flags])


def dry_run(command, capsys):
    with pytest.raises(SystemExit) as caught:
        run(f"{command} --dry_run")
    assert caught.value.code == 0 and not Path("out").exists()
    return capsys.readouterr().out


@pytest.mark.parametrize("name", RUNS)
def test_it_predicts_the_steps_without_the_weights(name, capsys):
    for folder in ("model", "teacher"):
        Path(folder, "model.safetensors").rename(f"{folder}.weights")
    text = dry_run(f"{RUNS[name]} --device_memory_gb 24", capsys)
    for folder in ("model", "teacher"):
        Path(f"{folder}.weights").rename(Path(folder, "model.safetensors"))
    run(RUNS[name])
    steps = json.loads(next(Path("out").glob("checkpoint-*/trainer_state.json")).read_text())["global_step"]
    assert f"Steps: {steps}, on 1 process." in text and "This is an estimate" in text
    assert ("reference" in text, "teachers" in text) == (name in ("dpo", "kto"), name == "minillm")


def test_it_calls_the_rewards_and_checks_every_row(capsys):
    expected = sum(tiny_tokenizer().encode("This is a dry run.", add_special_tokens=False)) % 5
    assert f"The reward spread gave {expected} and {expected} " in dry_run(f"{GRPO} {REWARD}", capsys)
    Path("broken.py").write_text("def short(completions, **_):\n    return [1.0] * 5\n")
    with pytest.raises((SystemExit, Exception), match="short"):
        run(f"{GRPO} --reward_funcs broken.py:short --dry_run")
    Path("rows.jsonl").write_text('{"text": "fine"}\n' * 700 + '{"text": 5}\n' + '{"text": "fine"}\n' * 300)
    with pytest.raises(SystemExit, match="row 700"):
        run("sft --dataset_name rows.jsonl --dry_run")


def test_it_does_not_give_the_rows_that_it_read_as_the_size_of_a_stream(capsys):
    Path("texts").mkdir()
    Path("texts/train.jsonl").write_text('{"text": "fine"}\n' * 200)
    assert "Data: a stream," in dry_run("sft --dataset_name texts --dataset_streaming --max_steps 2", capsys)


def test_it_plans_for_several_teachers(capsys):
    command = "distillation --dataset_name prompts.csv --prompt_column Question --max_completion_length 4"
    teachers = json.dumps({"a": "teacher", "b": "teacher"}, separators=",:")
    assert "teachers" in dry_run(f"{command} --teacher_model_name_or_path {teachers} --device_memory_gb 24", capsys)


def test_it_plans_a_large_model_for_a_card_that_is_not_there(capsys):
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    AutoConfig.for_model("qwen3", **sizes).save_pretrained("large")
    tiny_tokenizer().save_pretrained("large")
    command = f"{GRPO} {REWARD} --model_name_or_path large --device_memory_gb 24"
    with pytest.raises(SystemExit, match=r"(?s)needs at least.*would make it fit.*--use_peft"):
        run(f"{command} --dry_run")

    def weights(flags):
        return float(re.search(r"always +weights +([\d.]+) GiB", dry_run(f"{command} {flags}", capsys))[1])

    assert weights("--use_peft --lora_target_modules all-linear") == 15.42  # as on a real GPU
    assert 5.5 < weights("--use_peft --load_in_4bit") < 6.5 < weights("--use_peft --load_in_8bit") < 10
    LoraConfig(r=16, target_modules="all-linear", base_model_name_or_path="large").save_pretrained("adapter")
    assert weights("--model_name_or_path adapter") == 15.42


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"{GRPO} {REWARD} --device_memory_gb 24", "Add `--dry_run`"),
        (f"{GRPO} {REWARD} --device_memory_gb -1 --dry_run", "`device_memory_gb` is -1"),
        (f"{GRPO} {REWARD} --reward_weights 1 2 --dry_run", "`reward_weights` has 2 entries"),
        (f"{GRPO} --dry_run", "no reward"),
        ("distillation --dataset_name feedback.csv --dry_run", "no teacher"),
    ],
)
def test_a_mistake_is_named(command, message):
    with pytest.raises(SystemExit, match=message):
        run(command)
