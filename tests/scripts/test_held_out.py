"""Holding rows out, and evaluating on them, in the training commands."""

import json
import logging
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import umbel
from umbel.report import read_metrics, read_record
from umbel.scripts import run_training
from umbel.scripts.arguments import RunArguments
from umbel.scripts.run import parse_options
from umbel.scripts.sources import load_datasets

ROWS = [{"prompt": "say " + "ox " * number, "completion": "yak", "n": number} for number in range(10)]
SMALL = (
    "--model_name_or_path model --dataset_name rows.jsonl --test_split_size 0.3 --output_dir out --use_cpu "
    "--bf16 false --learning_rate 0.01 --max_steps 3 --per_device_train_batch_size 4 --gradient_accumulation_steps 1"
)
OWN = {"SFT": "", "GRPO": "--reward_funcs scores.py:spread --max_completion_length 4 --num_generations 2"}


@pytest.fixture(autouse=True)
def rows(workspace):
    Path("set").mkdir()
    for name in ("rows.jsonl", "set/train.jsonl"):
        Path(name).write_text("\n".join(map(json.dumps, ROWS)))


def train(flags="", name="SFT"):
    classes = getattr(umbel, f"{name}Trainer"), getattr(umbel, f"{name}Config")
    return run_training(*classes, f"{SMALL} {OWN[name]} {flags}".split())


def evaluations(trainer, name="eval_loss"):
    return [(entry["step"], entry[name]) for entry in trainer.state.log_history if name in entry]


def summary(printed):
    lines = printed[printed.index("Evaluations, of which") :].splitlines()
    return {line.split()[0]: line.split()[1:] for line in lines}


@pytest.mark.parametrize(("name", "size"), [("rows.jsonl", 0.3), ("rows.jsonl", 3), ("set", 0.21)])
def test_the_same_rows_are_always_held_out(name, size):
    parts = load_datasets(RunArguments(name, test_split_size=size), True)
    assert [[row["n"] for row in part] for part in parts] == [[0, 1, 3, 5, 6, 7, 9], [2, 4, 8]]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"test_split_size": 10}, "has 10 rows"),
        ({"test_split_size": 0.95}, "has 10 rows"),
        ({"test_split_size": 2.5}, "a whole number"),
        ({"dataset_name": None}, "no rows to hold out"),
        ({"dataset_streaming": True}, "A stream has no length"),
        ({"dataset_test_split": "dev"}, "each give the rows"),
        ({"eval_dataset_name": "rows.jsonl"}, "each give the rows"),
    ],
)
def test_a_split_that_cannot_be_made(options, words):
    with pytest.raises(ValueError, match=words):
        load_datasets(RunArguments(**{"dataset_name": "set", "test_split_size": 2} | options), True)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", ("no", None, False)),
        ("--eval_dataset_name a", ("steps", 0.2, True)),
        ("--do_eval --eval_steps 7", ("steps", 7, True)),
        ("--do_eval --eval_strategy no", ("no", None, False)),
        ("--do_eval --config no.yaml", ("no", None, False)),
        ("--do_eval --no_eval_on_start", ("steps", 0.2, False)),
        ("--do_eval --eval_delay 5", ("steps", 0.2, False)),
        ("--eval_strategy steps", ("steps", 10, True)),
        ("--do_eval --load_best_model_at_end --save_steps 30", ("steps", 30, True)),
        ("--do_eval --load_best_model_at_end --save_strategy epoch", ("epoch", None, True)),
    ],
)
def test_the_default_schedule_yields_to_the_users_options(flags, expected):
    Path("no.yaml").write_text("eval_strategy: no")
    config = parse_options(umbel.SFTConfig, flags.split(), {})[2]
    assert (config.eval_strategy, config.eval_steps, config.eval_on_start) == expected


@pytest.mark.parametrize(("name", "measure", "best"), [("SFT", "eval_loss", min), ("GRPO", "eval_reward", max)])
def test_evaluations_are_summarized_and_leave_the_weights_alone(name, measure, best, capsys):
    flags = "--use_peft --lora_dropout 0.3 --disable_dropout false"
    assert [step for step, _ in evaluations(train(f"{flags} --eval_strategy no --output_dir plain", name))] == [3]
    found = evaluations(train(flags, name), measure)
    assert [step for step, _ in found] == [0, 1, 2, 3]
    ours, plain = (load_file(f"{folder}/adapter_model.safetensors") for folder in ("out", "plain"))
    assert all(torch.equal(ours[key], plain[key]) for key in plain)
    shown, expected = summary(capsys.readouterr().out), [found[0], best(found, key=lambda each: each[1]), found[-1]]
    assert shown["step"] == [str(step) for step, _ in expected]
    assert list(map(float, shown[measure])) == pytest.approx([value for _, value in expected], rel=1e-3)


def test_the_summary_says_that_a_run_got_worse(capsys):
    train("--metric_for_best_model loss --greater_is_better true")
    printed = capsys.readouterr().out
    assert summary(printed)["step"] == ["0", "0", "3"]
    assert re.search("highest eval_loss:.*ended with a worse eval_loss than it had at step 0", printed, re.DOTALL)


def test_a_resume_keeps_the_start_and_repeats_no_evaluation(capsys, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    unbroken, before = evaluations(train("--save_steps 1")), summary(capsys.readouterr().out)
    for step in (2, 3):
        shutil.rmtree(f"out/checkpoint-{step}")
    for _ in range(2):  # The second time, the run has already finished.
        assert evaluations(train("--save_steps 1 --resume_from_checkpoint true")) == unbroken
        assert summary(capsys.readouterr().out) == before and read_record("out")["options"]["eval_on_start"]
    assert [line["step"] for line in read_metrics("out") if "eval_loss" in line["metrics"]] == [0, 1, 2, 3]
    assert "do not match" not in caplog.text
