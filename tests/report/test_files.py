import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.report.runs import HOSTILE, completion, episode, look_up, started, with_image
from umbel.report import read_completions, read_metrics
from umbel.report.files import LoggedCompletion, RunWriter

FORMAT_1 = Path(__file__).with_name("run_format_1")  # never regenerate it: it stands for runs already on disk
FORMAT_2 = FORMAT_1.with_name("run_format_2")  # nor this
FORMAT_3 = FORMAT_1.with_name("run_format_3")  # nor this


def log(writer, text, *steps):
    for step in steps:
        writer.metrics(step, {"text": text})
        writer.completions(step, "train", [completion(text)])


def history(folder):
    of_metrics = [(line["step"], line["metrics"]["text"]) for line in read_metrics(folder)]
    assert of_metrics == [(line["step"], line["completion"]) for line in read_completions(folder)]
    return of_metrics


def test_format_1_opens_whole():
    assert [(line["step"], line["metrics"]) for line in read_metrics(FORMAT_1)] == [
        (1, {"loss": None, "reward": 0.25}),
        (2, {"loss": 0.5, "reward": 0.75}),
        (2, {"eval_hard_reward": 0.5, "eval_hard_samples_per_second": 3.0}),
    ]
    rewards, columns, extras = {"exact": 0.25, "brief": None}, {"answer": "7"}, {"turns": [1]}
    assert [(line["split"], line["step"], LoggedCompletion.from_line(line)) for line in read_completions(FORMAT_1)] == [
        ("eval_hard", 2, LoggedCompletion(0, 0, "π?", "3", None, {}, 0.0, None, True, 1, {}, {})),
        ("train", 1, LoggedCompletion(0, 4, "2 + 5?", "007", 0.25, rewards, 1.5, [1, 2], False, 2, columns, extras)),
    ]


def test_format_2_opens_whole():
    [line] = read_completions(FORMAT_2)
    assert LoggedCompletion.from_line(line) == completion("two", prompt="[image]how many", images=[line["images"][0]])
    assert (FORMAT_2 / "_completions/images" / line["images"][0]).is_file()


def test_format_3_opens_whole(tmp_path):
    [line] = read_completions(FORMAT_3)
    transcript = look_up(with_image("red"), ending="crashed", error="It broke.")
    assert LoggedCompletion.from_line(line) == episode(transcript, tmp_path)
    assert (FORMAT_3 / "_completions/images" / line["transcript"]["messages"][1]["images"][0]).is_file()


def test_a_run_of_format_1_goes_on_in_the_latest(tmp_path):
    run = shutil.copytree(FORMAT_1, tmp_path / "run")
    started(run, 2).completions(3, "train", [completion(images=["name"])])
    lines = [(line["format_version"], line["images"], line["transcript"]) for line in read_completions(run)]
    assert lines == [(1, [], None), (1, [], None), (4, ["name"], None)]


@pytest.mark.parametrize("name", ["starts.jsonl", "metrics.jsonl", "_completions/train.jsonl"])
def test_a_newer_format_is_refused(tmp_path, name):
    log(started(tmp_path), "a", 1)
    (tmp_path / name).write_text('{"format_version": 5}\n')
    with pytest.raises(ValueError, match=r"jsonl has format version 5.*Upgrade Umbel"):
        history(tmp_path)


def test_resumes_replace_later_steps_and_delete_nothing(tmp_path):
    log(started(tmp_path), "a", 1, 2, 3, 4)
    log(started(tmp_path, 3), "b", 4, 5)
    assert history(tmp_path) == [(1, "a"), (2, "a"), (3, "a"), (4, "b"), (5, "b")]
    log(started(tmp_path, 1), "c", 2)
    assert history(tmp_path) == [(1, "a"), (2, "c")]
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 7


def test_a_fresh_run_keeps_only_its_own_first_evaluation(tmp_path):
    for text in ("old", "new"):
        log(writer := RunWriter(tmp_path), text, 0)
        writer.start(0)
        log(writer, text, 1)
    assert history(tmp_path) == [(0, "new"), (1, "new")]


def test_one_trainer_that_trains_twice(tmp_path):
    log(writer := started(tmp_path), "a", 1, 2)
    writer.start(0)
    log(writer, "b", 1)
    assert history(tmp_path) == [(1, "b")]


def test_a_trainer_that_only_evaluates_counts_until_one_trains(tmp_path):
    log(RunWriter(tmp_path), "alone", 0)
    assert history(tmp_path) == [(0, "alone")]
    log(started(tmp_path), "trained", 1)
    log(RunWriter(tmp_path), "afterwards", 0)
    assert history(tmp_path) == [(1, "trained")]


def test_a_line_cut_at_any_byte_costs_only_itself(tmp_path):
    writer, path = started(tmp_path), tmp_path / "metrics.jsonl"
    writer.metrics(1, {"é": 1})
    line = path.read_bytes()
    for length in range(len(line) - 1):
        path.write_bytes(line + line[:length])
        writer.metrics(2, {})
        assert [line["step"] for line in read_metrics(tmp_path)] == [1, 2]


def test_lines_of_another_program_are_passed_over(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n[1]\n\n')
    log(started(tmp_path), "a", 2)
    assert history(tmp_path) == [(2, "a")]


def test_any_value_becomes_strict_json_that_is_safe_to_print(tmp_path):
    values = {"nan": math.nan, "array": np.array([1, -np.inf]), (1, 2): b"x", "\ud800": "\udfff", "text": HOSTILE}
    started(tmp_path).metrics(1, values)
    text = (tmp_path / "metrics.jsonl").read_text(encoding="utf-8")
    assert text.removesuffix("\n").isprintable()
    expected = {"nan": None, "array": [1, None], "(1, 2)": "b'x'", r"\ud800": r"\udfff", "text": HOSTILE}
    assert json.loads(text)["metrics"] == expected


def test_each_split_has_its_own_file_in_the_folder(tmp_path):
    splits = ["train", "eval", "eval_a/b", "eval_a_b", "../out", "eval_" + "é" * 300]
    writer = started(tmp_path)
    for split in splits:
        writer.completions(1, split, [completion()])
    assert len(list((tmp_path / "_completions").iterdir())) == len(splits)
    assert sorted(line["split"] for line in read_completions(tmp_path)) == sorted(splits)


def test_the_manuals_code(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/watching.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    started(Path("outputs/baseline")).completions(1, "train", [completion("whole"), completion("cut", finished=False)])
    names = {}
    exec(manual.split("```python")[1].split("```")[0], names)
    assert [line["completion"] for line in names["cut_short"]] == ["cut"]
