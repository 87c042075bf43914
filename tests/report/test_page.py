"""What the page is given to show. tests/browser checks that it shows it."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.report.runs import HOSTILE, SPELT_OUT, completion, evaluation, page_data, started
from umbel.report import extremes, write_report


def lines_of(data):
    charts = [chart for section in data["sections"] for chart in section["charts"]]
    lines = (
        (chart["metric"], line) for chart in charts if "per_second" not in chart["metric"] for line in chart["lines"]
    )
    return {(metric, line["run"], line["split"]): line["points"] for metric, line in lines}


def groups_of(folder, *logged):
    writer = started(folder)
    writer.metrics(1, {})
    for completions in logged:
        writer.completions(1, "eval", completions)
    [step] = page_data(folder)["logs"][0]["steps"]
    return {group["heading"]: [one["text"] for one in group["completions"]] for group in step["groups"]}


def test_format_1_makes_a_page(tmp_path):
    data = page_data(shutil.copytree(Path(__file__).with_name("run_format_1"), tmp_path / "run"))
    assert lines_of(data) == {
        ("reward", 0, "train"): [[1, 0.25], [2, 0.75]],
        ("reward", 0, "eval_hard"): [[2, 0.5]],
        ("loss", 0, "train"): [[1, None], [2, 0.5]],
    }
    assert [(log["split"], len(log["steps"])) for log in data["logs"]] == [("train", 1), ("eval_hard", 1)]


def test_each_run_and_split_gets_its_own_line(tmp_path):
    first, second = started(tmp_path / "a"), started(tmp_path / "b")
    first.metrics(1, {"loss": 1, "rewards/exact/mean": 2, "rewards/exact/std": 3, "time/syncing": 0, "time/scoring": 4})
    first.metrics(1, evaluation("eval", loss=5, aux_loss=6, kl="text"))
    first.metrics(1, evaluation("train", loss=7))  # the summary at the end of training
    second.metrics(2, {"minillm/reverse_kl": 8, "rewards/margins": 9})
    assert lines_of(page_data(tmp_path / "a", tmp_path / "b")) == {
        ("loss", 0, "train"): [[1, 1]],
        ("rewards/exact/mean", 0, "train"): [[1, 2]],
        ("rewards/exact/std", 0, "train"): [[1, 3]],
        ("aux_loss", 0, "eval"): [[1, 6]],
        ("time/scoring", 0, "train"): [[1, 4]],
        ("loss", 0, "eval"): [[1, 5]],
        ("minillm/reverse_kl", 1, "train"): [[2, 8]],
        ("rewards/margins", 1, "train"): [[2, 9]],
    }


def test_every_metric_has_one_chart_and_the_main_ones_come_first(tmp_path):
    own = ["judge/[a]*", "tool_samples_per_second", "eval_like", HOSTILE]
    ours = ["epoch", "rewards/chosen", "time/judge", "rewards/margins", "mean_token_accuracy", "rewards/accuracies"]
    (writer := started(tmp_path)).metrics(1, dict.fromkeys([*ours, "loss", *own[::2], HOSTILE], 0))
    writer.metrics(1, evaluation("eval", **{"pass@4": 0.5, own[1]: 2}) | {"epoch": 0})
    data = page_data(tmp_path)
    assert [(section["title"], [chart["metric"] for chart in section["charts"]]) for section in data["sections"]] == [
        ("Reward", ["pass@4", "rewards/accuracies", "rewards/margins"]),
        ("Policy", ["loss", "mean_token_accuracy"]),
        ("Other metrics", [*own[::2], SPELT_OUT, own[1]]),
        ("Step time (seconds)", ["time/judge"]),
        ("Details", ["rewards/chosen", "epoch", "samples_per_second"]),
    ]
    assert [key for key in lines_of(data) if key[2] != "train"] == [("pass@4", 0, "eval")]


def test_runs_of_one_name_are_told_apart(tmp_path):
    runs = [tmp_path / "a/out", tmp_path / "b/out"]
    for run in runs:
        started(run).metrics(1, {})
    assert page_data(*runs, runs[0])["runs"] == ["a/out", "b/out"]


def test_groups_are_chosen_by_mean_reward(tmp_path):
    rewards = [[9, -9], [None, 1, 2], [None, None], [-2, -1]]
    logged = [completion(str(reward), reward, number) for number, group in enumerate(rewards) for reward in group]
    assert groups_of(tmp_path, logged) == {"Best group": ["2", "1", "None"], "Worst group": ["-1", "-2"]}


def test_groups_without_rewards_are_not_called_best(tmp_path):
    logged = [completion(text, None, number) for number, text in enumerate("abc")]
    assert groups_of(tmp_path, logged) == {"First group": ["a"], "Last group": ["c"]}


def test_the_later_of_two_evaluations_counts(tmp_path):
    assert groups_of(tmp_path, [completion("first")], [completion("second")]) == {"Only group": ["second"]}


def test_a_long_run_loses_detail_but_no_step(tmp_path, monkeypatch):
    monkeypatch.setattr(extremes, "_BUDGET", 50_000)
    writer = started(tmp_path)
    writer.metrics(1, {})
    for step in range(1, 21):
        writer.completions(step, "train", [completion(f"start{'x' * 5000}end", reward) for reward in range(8)])
    [log] = page_data(tmp_path)["logs"]
    assert len(json.dumps(log)) < 50_000
    assert [step["step"] for step in log["steps"]] == list(range(1, 21))
    best, worst = log["steps"][0]["groups"][0]["completions"]
    assert (best["reward"], worst["reward"]) == (7, 0)
    assert best["text"].replace("x", "") == "start [... 4,408 characters ...] end"


def test_no_more_than_the_budget_is_built_for_a_detail_that_does_not_fit(tmp_path, monkeypatch):
    built, step = [], extremes._step
    monkeypatch.setattr(extremes, "_BUDGET", 1000)
    monkeypatch.setattr(extremes, "_step", lambda number, *rest: built.append(number) or step(number, *rest))
    (writer := started(tmp_path)).metrics(1, {})
    for number in range(1, 21):
        writer.completions(number, "train", [completion("x" * 5000)])
    page_data(tmp_path)
    assert [number for number in built if number > 2] == list(range(3, 21))


def test_only_a_metric_with_one_finite_value_everywhere_is_folded(tmp_path):
    first, second = started(tmp_path / "a"), started(tmp_path / "b")
    for step in (1, 2):
        first.metrics(step, {"kl": 0.0, "rises": step, "by_run": 1, "by_split": 1, "nan": None})
    first.metrics(2, evaluation("eval", kl=0.0, by_split=2))
    second.metrics(1, {"kl": 0.0, "by_run": 2, "once": 1})
    sections = page_data(tmp_path / "a", tmp_path / "b")["sections"]
    assert [chart["metric"] for section in sections if section["folded"] for chart in section["charts"]] == ["kl"]


def test_errors_name_the_remedy(tmp_path):
    output = tmp_path / "report.html"
    with pytest.raises(ValueError, match="no run"):
        write_report([], output)
    with pytest.raises(OSError, match="missing is not a folder"):
        write_report([tmp_path / "missing"], output)
    with pytest.raises(ValueError, match=r"has no metrics\.jsonl.*not one of its checkpoints"):
        write_report([tmp_path], output)
    started(tmp_path).metrics(1, {})
    with pytest.raises(OSError, match="Choose another file"):
        write_report([tmp_path], tmp_path)


def test_a_report_needs_no_torch():
    code = "import sys, umbel.report; print(sorted({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
