"""A run that cannot learn says why, however short it is."""

import re
import sys
from types import SimpleNamespace

import pytest
from transformers import TrainerCallback

from tests.support.models import EOS
from tests.support.sft import PAIRS, train_sft
from tests.support.training import ROWS, logged, make_trainer, scripted, spread_reward, train
from umbel.report import read_completions, write_report
from umbel.report.health import check_health

ENDED, CUT = [[5, EOS], [6, 7, EOS], [9, EOS]], [([5, 6], False), ([7, 9, 4], False), ([8], False)]


def constant(value):
    return lambda completions, **_: [value] * len(completions)


def by_row(number, **_):
    return [float(each) for each in number]


@pytest.mark.parametrize("logging_steps", [1, 10])
@pytest.mark.parametrize(
    ("completions", "reward", "options", "said", "unsaid"),
    [
        (CUT, constant(0.0), {}, "nothing to learn.*about 0. 100% of them were truncated.*larger `max_comp", "hack"),
        (ENDED, constant(0.0), {}, "nothing to learn.*about 0. Try easier prompts", "max_completion_length"),
        (CUT, constant(1.0), {}, "about 1, so the reward is saturated.*hack", "Raise that limit|larger `max"),
        (ENDED, constant(None), {}, "Almost no completion got a reward.*No reward function returned", "same reward"),
        (ENDED, by_row, {}, "differed between prompts", "saturated"),
        (CUT, spread_reward, {"mask_truncated_completions": True}, "`mask_truncated_completions` removes", "same"),
        (ENDED, spread_reward, {"learning_rate": 0.0, "logging_steps": 1}, "learning rate was 0", "same reward"),
    ],
)
def test_the_summary_names_the_cause(caplog, completions, reward, options, said, unsaid, logging_steps):
    train(scripted(*completions), rewards=reward, **{"max_steps": 2, "logging_steps": logging_steps} | options)
    (summary,) = [each.getMessage() for each in caplog.records if "Health check after 2 steps" in each.getMessage()]
    assert re.search(said, summary, re.DOTALL) and not re.search(unsaid, summary)


def test_a_dead_reward_beside_a_solved_one_is_named(caplog):
    def accuracy(completions):
        return [0.0] * len(completions)

    train(scripted(*ENDED), rewards=[constant(1.0), accuracy], max_steps=2)
    assert "`accuracy` was always 0" in caplog.text and "saturated" not in caplog.text


def test_a_loss_that_explodes_is_named(caplog):
    train_sft(max_steps=4, optim="adamw_torch", learning_rate=5.0)
    assert "training has diverged" in caplog.text


def test_a_run_that_raises_is_not_called_healthy(capsys):
    def reward(completion_ids, trainer_state):
        return [sum(ids) / (1 - trainer_state.global_step) for ids in completion_ids]

    with pytest.raises(Exception, match="ZeroDivisionError"):
        train(scripted(*ENDED), rewards=reward, max_steps=2)
    assert "stopped before its end" in capsys.readouterr().out


def test_a_healthy_run_says_so(capsys):
    train(scripted(*ENDED), max_steps=2)
    train_sft()
    summaries = re.findall(r"Health check after .*", capsys.readouterr().out)
    assert [each[: each.index(" was" if " was" in each else " went")] for each in summaries] == [
        "Health check after 2 steps: no problem found. The reward",
        "Health check after 1 step: no problem found. The loss",
    ]


def test_a_long_run_warns_once_while_it_trains_and_the_report_says_so_too(tmp_path):
    with pytest.warns(UserWarning, match="In the last 10 steps.*saturated") as caught:
        train(scripted(*ENDED), rewards=constant(1.0), max_steps=12, output_dir=tmp_path)
    assert sum("saturated" in str(each.message) for each in caught) == 1
    write_report([tmp_path], tmp_path / "report.html")
    assert "the reward is saturated" in (tmp_path / "report.html").read_text()


def history(steps=40, **courses):
    """Each metric goes from its first value to its second halfway."""
    usual = {"step_time": (1, 1), "completions/clipped_ratio": (0, 0), "frac_reward_zero_std": (0.2, 0.2)}
    courses = usual | {name.replace("__", "/"): course for name, course in courses.items()}
    return [(step, {name: each[step > steps // 2] for name, each in courses.items()}) for step in range(1, steps + 1)]


@pytest.mark.parametrize(
    ("courses", "kinds"),
    [
        ({"sampling__surprisal": (1.2, 0.1)}, ["entropy"]),
        ({"sampling__surprisal": (0.12, 0.1)}, []),
        ({"sampling__sampling_logp_difference__mean": (0.01, 0.08)}, ["sampler gap"]),
        ({"sampling__sampling_logp_difference__mean": (0.04, 0.05)}, []),
        ({"tools__dropped_ratio": (0, 0.2)}, ["dropped results"]),
        ({"tools__dropped_ratio": (0.2, 0)}, []),
        (
            {"episodes__ended__crashed": (0, 0.2), "episodes__policy_error_ratio": (0, 0.5)},
            ["policy errors", "crashed"],
        ),
        ({"rewards__judge__failed_ratio": (0, 0.3)}, ["failing judge"]),
        ({"rewards__a__std": (1, 1), "rewards__b__std": (0, 0), "rewards__b__mean": (0, 0)}, ["constant b"]),
        ({"zero_gradient_ratio": (0, 1)}, ["no gradient"]),
        ({"skipped_steps": (None, 2)}, ["not finite"]),
        ({"reward": (0.1, 0.5), "frac_reward_zero_std": (0, 1)}, ["saturated"]),
        ({"reward": (0.5, 0), "frac_reward_zero_std": (0, 1)}, ["dead"]),
        ({"rows__cut_ratio": (0.5, 0.5)}, ["truncated rows"]),
    ],
)
def test_what_the_metrics_show(courses, kinds):
    assert [finding.kind for finding in check_health(history(**courses), {"num_generations": 4})] == kinds


@pytest.mark.parametrize("logging_steps", [1, 6])
def test_a_step_without_targets_is_no_part_of_the_logged_loss(caplog, logging_steps):
    options = {"max_length": 24, "per_device_train_batch_size": 1, "learning_rate": 0.0}
    long = {"prompt": "say " * 9, "completion": " ox"}
    mixed = train_sft(rows=[*PAIRS[:4], long, long], max_steps=6, logging_steps=logging_steps, **options)
    clean = train_sft(rows=PAIRS[:4], max_steps=4, logging_steps=min(logging_steps, 4), **options)
    for name in ("loss", "train_loss"):
        assert logged(mixed, name) == pytest.approx(logged(clean, name))
    assert "33.3% of the rows had no training signal" in caplog.text


def test_a_run_that_ends_between_two_logs_keeps_its_last_completions(tmp_path):
    train(max_steps=2, logging_steps=10, log_completions=True, num_completions_to_print=0, output_dir=tmp_path)
    assert [line["step"] for line in read_completions(tmp_path)] == [2] * 8


def test_an_evaluation_after_training_reaches_a_tracker_that_has_closed(monkeypatch):
    class Reopens(TrainerCallback):  # as trackio's callback does
        def on_log(self, *_, **__):
            wandb.run = "open"

    sent = []
    monkeypatch.setitem(sys.modules, "wandb", wandb := SimpleNamespace(run=None, log=sent.append, Table=dict))
    trainer = make_trainer(log_completions=True, extra={"callbacks": [Reopens], "eval_dataset": ROWS[:1]})
    trainer.args.report_to = ["wandb"]
    with pytest.warns(UserWarning, match="`report_to`"):
        trainer.evaluate()
    assert [len(each["completions/eval"]["data"]) for each in sent] == [4]


def test_printed_metrics_spell_out_control_characters(capsys):
    make_trainer().log_metrics("eval", {"right/\x1b[2J": 1.0})
    assert "right/\\u001b[2J" in capsys.readouterr().out
