"""`umbel eval`."""

import json
import re
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.support.agents import chat_model
from tests.support.chats import chat_tokenizer
from tests.support.models import naive_logits, tiny_tokenizer
from tests.support.training import ROWS, make_trainer, spread_reward
from tests.support.vision import picture, vision_model, vision_processor
from umbel.cli import main
from umbel.scoring import Scorer
from umbel.scripts.arguments import RunArguments
from umbel.scripts.eval import evaluator
from umbel.scripts.eval.intervals import estimate
from umbel.scripts.sources import load_datasets

REWARD = "--reward_funcs tests.support.training.spread_reward"
PLAIN = f"--dataset_name rows.jsonl {REWARD} --max_completion_length 8"
OWN = """
from tests.support.agents import Talking

class Fragile(Talking):
    def step(self, action):
        if len(action) % 3 == 0:
            raise RuntimeError
        return "over", 1.0, True, False, {}

def known(number, log_metric, **_):
    log_metric("own", 7)
    return [None if row == 0 else row % 2 for row in number]

def never(prompts):
    return [None] * len(prompts)

def wide(image, **_):
    return [each.endswith("wide.png") for each in image]

known.__name__ = "known\\x1b[2J"
"""


@pytest.fixture(autouse=True)
def files(workspace):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    Path("own.py").write_text(OWN)


def run(flags, model="model"):
    main(["eval", "--model_name_or_path", model, "--use_cpu", "--bf16", "false", *flags.split()])


def result(flags, model="model"):
    run(f"--output out/result.json {flags}", model)
    return json.loads(Path("out/result.json").read_text())


def test_it_measures_what_a_trainers_evaluation_does_at_any_batch_size():
    options = {"pass_k": [1, 2], "pass_threshold": 1.5, "temperature": 0.7, "generation_kwargs": None}
    theirs = make_trainer(model="model", rewards=spread_reward, **options).evaluate(ROWS)
    flags = f"{PLAIN} --num_generations 4 --pass_k 2 --pass_threshold 1.5 --temperature 0.7"
    ours = result(flags)["model"]
    assert (ours["pass@1"]["value"], ours["pass@2"]["value"], ours["metrics"]["reward"]) == pytest.approx(
        (theirs["eval_pass@1"], theirs["eval_pass@2"], theirs["eval_reward"])
    )
    assert 0 < ours["pass@1"]["low"] < ours["pass@1"]["value"] < ours["pass@1"]["high"] < 1
    assert result(f"{flags} --per_device_eval_batch_size 1")["model"]["rows"] == ours["rows"]


def test_it_scores_nothing_and_writes_nothing_unless_asked(monkeypatch, capsys):
    monkeypatch.setattr(Scorer, "run", None)
    monkeypatch.setattr(torch.Tensor, "backward", None)
    before = sorted(Path().rglob("*"))
    run(f"{PLAIN} --log_completions --num_problems 1")
    printed = capsys.readouterr().out
    assert sorted(Path().rglob("*")) == before and "say ox" in printed and "say yak" not in printed
    assert re.search(r"\npass@1 +[\d.]+% \[[\d.]+%, [\d.]+%\]\npass@8 ", printed)


def test_a_greedy_adapter_gives_its_own_likeliest_tokens():
    model = get_peft_model(AutoModelForCausalLM.from_pretrained("model"), LoraConfig(init_lora_weights=False))
    model.save_pretrained("adapter")
    Path("own.py").write_text(
        "def keep(completion_ids, log_extra):\n    log_extra('ids', completion_ids)\n    return [1]"
    )
    Path("eval.yaml").write_text("temperature: 0\nlog_completions: true\nprompt_column: Question\nnum_problems: 1")
    found = result(
        "--config eval.yaml --dataset_name prompts.csv --reward_funcs own.py:keep --max_completion_length 6", "adapter"
    )
    [completion] = found["model"]["completions"]
    ids = completion["extras"]["ids"]
    assert naive_logits(model, tiny_tokenizer().encode("say ox"), ids).argmax(-1).tolist() == ids
    assert (found["settings"]["temperature"], found["settings"]["pass_k"]) == (0, [1])


def test_a_comparison_pairs_the_problems_and_seeds(capsys):
    flags = f"{PLAIN} --num_generations 2 --confidence 0.8"
    same = result(f"{flags} --baseline model")["comparison"]["pass@1"]
    assert same["ties"] == 12 and same["low"] < same["value"] == 0 < same["high"]

    get_peft_model(AutoModelForCausalLM.from_pretrained("teacher"), LoraConfig()).save_pretrained("adapter")
    found = result(f"{flags} --baseline adapter")
    assert found["baseline"] == result(flags, "teacher")["model"] | {"name": "adapter"}
    pairs = zip(found["model"]["rows"], found["baseline"]["rows"], strict=True)
    gaps = [(ours["passed"] - theirs["passed"]) / 2 for ours, theirs in pairs]
    counts = {"wins": sum(gap > 0 for gap in gaps), "losses": sum(gap < 0 for gap in gaps), "ties": gaps.count(0)}
    assert found["comparison"]["pass@1"] == estimate(gaps, 0.8, -1)._asdict() | counts and all(counts.values())
    assert "{wins}/{ties}/{losses}\n".format(**counts) in capsys.readouterr().out


def test_rows_without_the_reward_are_left_out_and_counted(capsys):
    flags = f"--dataset_name rows.jsonl {REWARD} own.py:known --pass_reward known\x1b[2J --max_completion_length 1"
    found, printed = result(flags)["model"], capsys.readouterr().out
    assert found["pass@8"]["value"] == pytest.approx(6 / 11) and found["metrics"]["own"] == 7
    assert "has that reward: 1\n" in printed and "\x1b" not in printed


def test_an_environment_needs_no_rows_and_its_crashes_are_failures():
    for part in (chat_model(), chat_tokenizer()):
        part.save_pretrained("chat")
    flags = '--generation_kwargs {"eos_token_id":[' + ",".join(map(str, range(150, 230))) + "]}"
    found = result(f"{flags} --environment own.py:Fragile --num_problems 3 --baseline chat", "chat")
    crashed = found["model"]["metrics"]["episodes/policy_error_ratio"]
    assert 0 < crashed < 1 and found["model"]["pass@1"]["value"] == pytest.approx(1 - crashed)
    assert found["comparison"]["pass@1"]["ties"] == 3


def test_rows_may_have_images():
    for part in (vision_model("llava"), vision_processor("llava")):
        part.save_pretrained("seeing")
    picture(0).save("wide.png")
    picture(1, (16, 16)).save("small.png")
    Path("images.csv").write_text("prompt,image\nwhat,wide.png\nwhat,small.png\n")
    found = result("--dataset_name images.csv --reward_funcs own.py:wide --max_completion_length 2", "seeing")
    assert [row["passed"] for row in found["model"]["rows"]] == [8, 0]


def test_a_data_set_gives_its_test_split():
    Path("set").mkdir()
    for split, count in (("train", 3), ("test", 2)):
        Path(f"set/{split}.jsonl").write_text("\n".join(map(json.dumps, ROWS[:count])))
    flags = f"--dataset_name set {REWARD} --max_completion_length 1"
    assert result(flags)["problems"] == 2
    assert result(f"{flags} --dataset_test_split train --dataset_streaming")["problems"] == 3
    mixed = result(f"{flags} --dataset_name set rows.jsonl --dataset_test_split train")
    assert [each["problems"] for each in mixed["results"]] == [3, 12]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"{PLAIN} --learning_rate 0.1", "`learning_rate` is an option of training. Remove it"),
        (f"{PLAIN} --use_peft", "an option of training"),
        (f"{PLAIN} --offload_optimizer_for_sampling", "an option of training"),
        (f"{PLAIN} --eval_temperature=0", "training. Did you mean 'temperature'"),
        (f"{PLAIN} --basline teacher", "no option 'basline'. Did you mean 'baseline'"),
        (f"{PLAIN} --pass_k 9", "Raise `num_generations`"),
        (f"{PLAIN} --confidence 95", "between 0 and 1"),
        (f"{PLAIN} --baseline ./absent", "baseline './absent' cannot be loaded"),
        (f"{PLAIN} --num_generations 0", "`num_generations` is 0"),
        (f"{PLAIN} --output model", "cannot be written"),
        (f"{PLAIN} --output rows.jsonl", "overwrite the data"),
        (f"{PLAIN} --dataset_test_split other", "files have no splits"),
        (f"{PLAIN} --all_checkpoints", "no complete checkpoint in model"),
        (f"{PLAIN} --dataset_name rows.jsonl rows.jsonl", "rows.jsonl more than once"),
        (f"{PLAIN} --dataset_name rows.jsonl prompts.csv --output prompts.csv", "overwrite the data"),
        (f"{PLAIN} --breakdown_column level", "rows.jsonl, row 0: There is no column 'level'"),
        (f"{PLAIN} --test_split_size -1", "above 0"),
        (f"{PLAIN} --dataset_train_split other", "an option of training"),
        ("--environment own.py:Fragile --num_problems 1 --breakdown_column level", "there are no rows"),
        ("--dataset_name rows.jsonl", "no reward that decides a pass"),
        ("--environment own.py:Fragile", "`--num_problems`"),
        (f"{PLAIN} --reward_funcs own.py:never", "No completion of model got a reward"),
    ],
)
def test_a_mistake_is_named(flags, words):
    with pytest.raises(SystemExit, match=f"^Error: .*{words}"):
        run(flags)


def test_the_help_names_real_flags_and_none_of_training(capsys):
    def flags(option):
        with pytest.raises(SystemExit, match="0"):
            main(["eval", option])
        return set(re.findall(r"--[a-z_]+\b(?!-)", capsys.readouterr().out))

    assert {"--baseline"} < flags("--help") < (full := flags("--help-all"))
    assert not full & {"--max_steps", "--lora_r", "--output_dir"}


def train(flags=""):
    options = "--use_cpu --bf16 false --learning_rate 0.03 --num_generations 4 --per_device_train_batch_size 4"
    main(f"grpo --model_name_or_path model --output_dir run {PLAIN} {options} --save_steps 1 {flags}".split())


def test_a_sweep_loads_each_of_the_runs_own_models_once_for_all_datasets(capsys):
    train("--max_steps 3")
    Path("run/checkpoint-3").rename("run/checkpoint-10")
    Path("run/checkpoint-2/model.safetensors").write_bytes(b"")
    shutil.copytree("run/checkpoint-1", "run/checkpoint-5")
    Path("run/_other_runs.json").write_text('{"checkpoints": ["checkpoint-5"]}')
    Path("more.jsonl").write_text("\n".join(map(json.dumps, ROWS[5:9])))
    flags = f"{PLAIN} --num_generations 2 --log_completions"
    with patch.object(evaluator.Models, "load", wraps=evaluator.Models.load) as load:
        found = result(f"{flags} --all_checkpoints --dataset_name rows.jsonl more.jsonl", "run")
    models, printed = {"run/checkpoint-1": 1, "run/checkpoint-10": 10, "run": 3}, capsys.readouterr().out
    assert [call.args[0] for call in load.call_args_list] == list(models) and found["format_version"] == 2
    assert [(each["dataset"], each["model"]["name"], each["step"]) for each in found["results"]] == [
        (dataset, *model) for dataset in ("rows.jsonl", "more.jsonl") for model in models.items()
    ]
    assert "Skipping the model in run/checkpoint-2" in printed and "baseline" not in found["results"][0]
    assert re.search(r"dataset: more.jsonl\n\nmodel +step +pass@1.*\nrun/checkpoint-1 +1 ", printed)

    alone, last = (
        result(f"{flags} --dataset_name more.jsonl --baseline run/checkpoint-1", "run"),
        found["results"][-1],
    )
    assert alone == {"format_version": 1} | {key: last[key] for key in last.keys() - {"step", "worse"}}
    assert last["model"]["completions"] != last["baseline"]["completions"]


def test_a_sweep_takes_a_baseline_and_leaves_out_an_earlier_runs_model():
    train("--max_steps 2")
    make_trainer(model="model", output_dir="run", save_strategy="steps", max_steps=1, save_only_model=True).train()
    found = result(f"{PLAIN} --all_checkpoints --baseline teacher --num_problems 1", "run")["results"]
    assert [(each["model"]["name"], each["baseline"]["name"]) for each in found] == [("run/checkpoint-1", "teacher")]


def test_a_breakdown_and_the_problems_that_got_worse(capsys):
    levels = ["10", "9", "a\x1b[2J\nb"]
    rows = [row | {"prompt": f"{row['prompt']}\x1b", "Level": levels[n % 3]} for n, row in enumerate(ROWS)]
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    [found] = result(f"{PLAIN} --num_generations 4 --baseline teacher --breakdown_column level")["results"]
    ours, theirs = ([row["passed"] for row in found[role]["rows"]] for role in ("model", "baseline"))
    assert [part["value"] for part in found["breakdown"]["parts"]] == ["9", "10", levels[2]]
    for part, first in zip(found["breakdown"]["parts"], (1, 0, 2), strict=True):
        own, other = sum(ours[first::3]) / 16, sum(theirs[first::3]) / 16
        values = [part[key]["pass@1"]["value"] for key in ("model", "baseline", "comparison")]
        assert part["problems"] == 4 and values == pytest.approx([own, other, own - other])

    worse = sorted((n for n in range(12) if ours[n] < theirs[n]), key=lambda n: ours[n] - theirs[n])
    assert [(each["row"], each["prompt"]) for each in found["worse"]] == [(n, rows[n]["prompt"]) for n in worse]
    printed, top = capsys.readouterr().out, worse[0]
    assert re.search(rf"got worse: {len(worse)}\n.*\n{top} +{theirs[top]}/4 +{ours[top]}/4 +say", printed)
    assert "\x1b" not in printed and "\na\\u001b[2J b " in printed


def test_a_breakdown_leaves_its_column_to_the_rewards_and_finds_a_renamed_one():
    flags = "--dataset_name rows.jsonl --reward_funcs own.py:known --max_completion_length 1 --num_problems 3"
    parts = result(f"{flags} --breakdown_column number")["results"][0]["breakdown"]["parts"]
    assert ["model" in part and part["model"]["pass@1"]["value"] for part in parts] == [False, 1, 0]
    flags = f"{PLAIN} --dataset_name prompts.csv --prompt_column Question --solution_column Answer"
    parts = result(f"{flags} --breakdown_column Answer")["results"][0]["breakdown"]["parts"]
    assert {part["value"]: part["problems"] for part in parts} == {"7": 2, "007": 2}


def test_the_rows_that_training_holds_out_can_be_evaluated():
    _, held_out = load_datasets(RunArguments("rows.jsonl", test_split_size=0.25), True)
    found = result(f"{PLAIN} --test_split_size 0.25 --temperature 0 --log_completions")["model"]["completions"]
    assert [each["columns"]["number"] for each in found] == [row["number"] for row in held_out] != [0, 1, 2]


def test_it_runs_a_reward_from_a_file_in_worker_processes():
    Path("crash-once.py").write_text(
        "import os\ndef reward(number):\n    return os._exit(1) if 0 in number else [1] * len(number)"
    )
    flags = "--dataset_name rows.jsonl --reward_funcs crash-once.py:reward --max_completion_length 4 --num_problems 4"
    workers = "--worker_processes 1 --worker_memory_gb 1 --reward_failure penalize"
    assert result(f"{flags} --num_generations 1 {workers}")["model"]["pass@1"]["value"] == 0.75
