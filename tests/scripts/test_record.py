"""The run record says what a run was given, and the commands read it."""

import hashlib
import json
from pathlib import Path

import pytest
import torch

from tests.support.sft import train_sft
from tests.support.training import make_trainer, spread_reward, train
from umbel.cli import main
from umbel.report import read_record
from umbel.scripts.eval import run as evaluation
from umbel.scripts.generate import run as generation

SHARED = "--dataset_name prompts.csv --prompt_column Question --reward_funcs scores.py:spread --max_completion_length 4"


def grpo(flags="", *more):
    options = (
        f"{SHARED} --use_cpu --bf16 false --max_steps 2 --save_steps 1 --num_generations 4 --output_dir run {flags}"
    )
    main(["grpo", "--model_name_or_path", "model", *options.split(), *more])


def asked(model, *flags):
    options = f"{SHARED} --use_cpu --log_completions --num_generations 1 --output out.json"
    main(["eval", "--model_name_or_path", model, *options.split(), *flags])
    return json.loads(Path("out.json").read_text())["model"]["completions"][0]["given_prompt"]


def test_the_folder_each_checkpoint_the_report_and_the_card_say_what_was_given():
    grpo("--beta 0.25", "--system_prompt", "be terse")
    record = read_record("run")
    assert [read_record(f"run/checkpoint-{step}")["step"] for step in (1, 2)] == [1, 2]
    assert (record["format_version"], record["algorithm"], record["options"]["beta"]) == (1, "GRPO", 0.25)
    assert record["model"]["path"] == record["reference"]["path"] == str(Path("model").resolve())
    (reward,), data = record["code"]["rewards"], record["data"]["train"]
    for source, name, key in ((reward, "scores.py", "file_sha256"), (data, "prompts.csv", "sha256")):
        assert (source["path"], source[key]) == (
            str(Path(name).resolve()),
            hashlib.sha256(Path(name).read_bytes()).hexdigest(),
        )
    assert record["versions"]["torch"] == torch.__version__ and record["hardware"]["processes"] == 1

    main(["report", "run"])
    for text in (Path("report.html").read_text(), Path("run/README.md").read_text()):
        assert [each for each in ("prompts.csv", "spread", "be terse", "0.25") if each not in text] == []


def test_a_run_names_its_parent_and_a_resume_keeps_its_id():
    train(model="model", output_dir="first", save_strategy="steps", save_steps=1, max_steps=2).save_model()
    train(model="first", output_dir="second")
    make_trainer(model="model", output_dir="third", max_steps=2).train("first/checkpoint-1")
    first, second, third = map(read_record, ["first", "second", "third"])
    assert second["parent"] == {"id": first["id"], "step": 2, "path": str(Path("first").resolve())}
    assert second["id"] != first["id"] == third["id"] and third["resumed_from"]["step"] == 1


def test_the_record_beside_a_model_describes_that_model():
    train(model="model", output_dir="run", seed=1).save_model()
    later = train(model="model", output_dir="run", seed=2)
    main(["report", "run"])
    assert read_record("run")["options"]["seed"] == 1 and "seed = 2" in Path("report.html").read_text()
    later.save_model()
    assert read_record("run")["options"]["seed"] == 2


def test_a_resume_says_that_a_rewards_code_has_changed():
    def spread(completion_ids, **_):
        return spread_reward(completion_ids)

    train(rewards=spread, output_dir="run", save_strategy="steps", save_steps=1)

    def spread(completion_ids, **_):
        return [-each for each in spread_reward(completion_ids)]

    with pytest.warns(UserWarning, match="the code of `.*spread` was"):
        make_trainer(rewards=spread, output_dir="run").train(True)


def test_eval_prompts_a_model_as_it_was_trained(capsys):
    grpo("--use_peft", "--system_prompt", "be terse")
    main(["merge", "run", "--output_dir", "merged"])
    user = {"role": "user", "content": "say ox"}
    for model in ("run", "run/checkpoint-1", "merged"):
        assert asked(model) == [{"role": "system", "content": "be terse"}, user]
    assert "training run's system prompt: 'be terse'" in capsys.readouterr().out
    assert asked("run", "--system_prompt", "be long") == [{"role": "system", "content": "be long"}, user]
    assert asked("run", "--use_training_format", "false") == asked("model") == "say ox"


@pytest.mark.parametrize("systems", [["be terse"] * 2, ["be terse", "be long"]])
def test_the_format_of_a_scripts_rows_is_recorded_too(systems):
    turns = [{"role": "user", "content": "say ox"}, {"role": "assistant", "content": "ox"}]
    rows = [{"messages": [{"role": "system", "content": each}, *turns]} for each in systems]
    train_sft("model", rows, output_dir="run").save_model()
    assert asked("run") == rows[0]["messages"][len(set(systems)) - 1 : 2]


def test_eval_and_generate_keep_a_merge_in_fp32_if_bf16_would_lose_its_update(monkeypatch):
    grpo("--use_peft --learning_rate 1e-4")
    main(["merge", "run", "--output_dir", "merged"])
    monkeypatch.setattr("umbel.config.base.has_native_bf16", lambda on_cpu: True)
    for command, flags in ((evaluation, []), (generation, ["--dataset_name", "a.csv", "--output", "b.jsonl"])):
        parsed = [command.parse_options(["--model_name_or_path", name, *flags], "out") for name in ("merged", "run")]
        assert [config.bf16 for _, _, config in parsed] == [False, True]


def test_eval_keeps_the_first_result_if_the_baseline_fails(capsys):
    Path("judge.py").write_text(
        "calls = []\ndef judge(prompts):\n    calls.append(1 / (1 - len(calls)))\n    return [1] * len(prompts)"
    )
    with pytest.raises((SystemExit, RuntimeError)):
        asked("model", "--baseline", "teacher", "--reward_funcs", "judge.py:judge")
    assert (
        json.loads(Path("out.json").read_text())["model"]["pass@1"]["value"] == 1
        and "pass@1" in capsys.readouterr().out
    )


def test_a_record_from_a_later_umbel_is_refused():
    Path("model/umbel_run.json").write_text('{"format_version": 2}')
    with pytest.raises(SystemExit, match="Upgrade Umbel"):
        asked("model")
