"""`umbel generate`."""

import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.agents import chat_model
from tests.support.chats import chat_tokenizer
from tests.support.models import naive_logits, tiny_tokenizer
from umbel import SFTConfig, SFTTrainer
from umbel.cli import main

ROWS = [
    {"prompt": f"say {word}", "text": word, "level": n}
    for n, word in enumerate(["ox", "yak", "owl", "elk", "bee", "cod"])
]
OWN = """
import os

def odd(completion_ids, level, **_):
    if str(level[0]) == os.environ.get("FAIL_AT"):
        raise KeyboardInterrupt
    return [sum(ids) % 3 / 2 for ids in completion_ids]

def clock(city: str) -> str:
    '''Tell the time.

    Args:
        city: The city.
    '''
    return "noon"
"""
BASE = "generate --model_name_or_path model --use_cpu --bf16 false --dataset_name rows.jsonl --max_completion_length 30"
REWARDED = "--reward_funcs own.py:odd --num_generations 6"


@pytest.fixture(autouse=True)
def files(workspace):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    Path("own.py").write_text(OWN)


def lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def generate(flags, output="out.jsonl"):
    main(f"{BASE} --output {output} {flags}".split())
    return lines(output) if output.endswith("jsonl") else pyarrow.parquet.read_table(output).to_pylist()


def train(command, data, model="model"):
    flags = f"--model_name_or_path {model} --use_cpu --bf16 false --max_steps 1 --output_dir trained --report_to none"
    main(f"{command} {flags} --dataset_name {data}".split())


def test_greedy_rows_hold_the_models_own_tokens_and_the_source_columns():
    model, tokenizer = AutoModelForCausalLM.from_pretrained("model"), tiny_tokenizer()
    for number, (source, row) in enumerate(zip(ROWS, generate("--temperature 0"), strict=True)):
        prompt, ids = tokenizer.encode(source["prompt"]), []
        while len(ids) < 30 and tokenizer.eos_token_id not in ids:
            with torch.no_grad():
                ids.append(int(naive_logits(model, prompt, [*ids, 0])[-1].argmax()))
        expected = {"prompt": source["prompt"], "source_text": source["text"], "level": number, "row": number}
        expected |= {"completion": tokenizer.decode(ids, skip_special_tokens=True)}
        assert row == expected | {"finished": tokenizer.eos_token_id in ids}


def test_each_filter_equals_filtering_all_the_completions_and_trainers_read_the_results(capsys):
    everything = generate(REWARDED)
    groups = [[row for row in everything if row["row"] == number] for number in range(6)]
    rates = [sum(row["reward"] == 1 for row in group) / 6 for group in groups]
    ranked = [sorted((row for row in group if row["finished"]), key=lambda row: -row["reward"]) for group in groups]
    assert len(everything) == 36 and [group[0]["pass_rate"] for group in groups] == pytest.approx(rates)
    assert {row["finished"] for row in everything} == {True, False}

    best = generate(f"{REWARDED} --keep best --num_best 2", "best.parquet")
    assert best == [row for group in ranked for row in group[:2]]
    passed = generate(f"{REWARDED} --keep passed", "passed.jsonl")
    assert passed == [row for group in ranked for row in group if row["reward"] == 1] != []
    pairs = [(row["chosen"], row["rejected"]) for row in generate(f"{REWARDED} --keep pairs", "pairs.jsonl")]
    unequal = [group for group in ranked if group and group[0]["reward"] > group[-1]["reward"]]
    assert pairs == [(group[0]["completion"], group[-1]["completion"]) for group in unequal] != []
    middle = sorted(rates)[3]
    kept = generate(f"{REWARDED} --keep rows --pass_rate_range 0 {middle - 0.01}", "easy.jsonl")
    expected = [
        row | {"pass_rate": pytest.approx(rate)} for row, rate in zip(ROWS, rates, strict=True) if rate < middle
    ]
    assert kept == expected != []

    for command, name, count in (("sft", "best.parquet", len(best)), ("dpo", "pairs.jsonl", len(pairs))):
        train(command, name)
        assert f"Data: {count} row" in (text := capsys.readouterr().out) and "plain text" not in text


def test_an_interrupted_file_is_continued_with_the_same_options_and_rows_only(monkeypatch):
    whole, flags = generate(REWARDED, "whole.jsonl"), f"{REWARDED} --per_device_eval_batch_size 12"
    monkeypatch.setenv("FAIL_AT", "4")
    with pytest.raises(KeyboardInterrupt):
        generate(flags)
    assert not Path("out.jsonl").exists() and len(lines("out.jsonl.partial.jsonl")) == 24
    with Path("out.jsonl.partial.jsonl").open("a") as file:
        file.write('{"prompt": "half a li')
    with pytest.raises(SystemExit, match="was begun with `seed=42`"):
        generate(f"{flags} --seed 1")
    with pytest.raises(SystemExit, match="was begun with `max_prompt_length=None`"):
        generate(f"{flags} --max_prompt_length 3")
    Path("other.jsonl").write_text("\n".join(map(json.dumps, ROWS[::-1])))
    with pytest.raises(SystemExit, match="other source rows"):
        generate(f"{flags} --dataset_name other.jsonl")
    monkeypatch.setenv("FAIL_AT", "0")  # The finished rows are not sampled again.
    assert generate(flags) == whole and [path.name for path in Path().glob("out.*")] == ["out.jsonl"]


def test_episodes_keep_their_tools_and_sft_trains_on_them(capsys):
    for part in (chat_model(), chat_tokenizer()):
        part.save_pretrained("chat")
    rows = generate("--model_name_or_path chat --tools own.py:clock --num_generations 2 --num_problems 2")
    assert [row["prompt"] for row in rows[::2]] == [[{"role": "user", "content": row["prompt"]}] for row in ROWS[:2]]
    assert {(row["tools"][0]["function"]["name"], row["completion"][0]["role"]) for row in rows} == {
        ("clock", "assistant")
    }
    train("sft", "out.jsonl", "chat")
    assert "Data: 4 rows" in capsys.readouterr().out


def test_two_processes_write_the_file_of_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m umbel"
    flags = f"{REWARDED} --per_device_eval_batch_size 12"
    subprocess.run([sys.executable, *f"{launch} {BASE} {flags} --output two.jsonl".split()], check=True)
    assert lines("two.jsonl") == generate(REWARDED)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--output out.csv", "ends in .jsonl or .parquet"),
        ("--output rows.jsonl", "exists already"),
        ("--tools own.py:clock --output out.parquet", "Write a .jsonl file"),
        ("--keep most", "`keep`"),
        ("--keep best", "choose by reward"),
        ("--num_best 2", "only with `--keep best`"),
        (f"{REWARDED} --pass_rate_range 0.9 0.1", "with the lower first"),
        (f"{REWARDED} --keep pairs --num_generations 1", "at least 2"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_file(flags, message):
    before = sorted(Path().glob("*.*"))
    with pytest.raises(SystemExit, match=message):
        generate(flags)
    assert sorted(Path().glob("*.*")) == before and lines("rows.jsonl") == ROWS


def test_sft_does_not_train_on_the_tool_results_of_a_generated_episode():
    for part in (chat_model(), chat_tokenizer()):
        part.save_pretrained("chat")
    (row,) = generate("--model_name_or_path chat --tools own.py:clock --num_generations 1 --num_problems 1")
    call = {"type": "function", "function": {"name": "clock", "arguments": {"city": "Oslo"}}}
    result, answer = {"role": "tool", "name": "clock", "content": "zzzz"}, {"role": "assistant", "content": "qqqq"}
    row["completion"] = [{"role": "assistant", "tool_calls": [call]}, result, answer]
    trainer = SFTTrainer("chat", SFTConfig("out", use_cpu=True, max_length=None), train_dataset=[row])
    (sample,) = trainer.row_survey.add(row, 0)
    targets = chat_tokenizer().decode(sample.completion.id_array[sample.mask_array])
    assert "qqqq" in targets and "Oslo" in targets and "zzzz" not in targets
