"""TensorBoard and the notebook's progress table, through transformers' own callbacks."""

import html
import re

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from torch.utils.tensorboard import SummaryWriter
from transformers.integrations import TensorBoardCallback
from transformers.utils.notebook import NotebookProgressCallback

from tests.report.runs import HOSTILE, SPELT_OUT, completion
from tests.support.training import ROWS, logged, train
from umbel.report import read_completions
from umbel.report.trackers import send_to_tensorboard


def texts(folder, split):
    """The text of each step."""
    files = (EventAccumulator(str(path)).Reload() for path in sorted(folder.rglob("*tfevents*")))
    tag = f"completions/{split}/text_summary"
    events = [event for file in files if tag in file.Tags()["tensors"] for event in file.Tensors(tag)]
    return [(event.step, event.tensor_proto.string_val[0].decode()) for event in events]


def test_tensorboard_gets_the_completions_of_training_and_of_a_later_evaluation(tmp_path):
    options = {"max_steps": 3, "logging_steps": 2, "log_completions": True, "num_completions_to_print": 0}
    train(output_dir=tmp_path, report_to="tensorboard", **options).evaluate(ROWS[:1])
    sent = [(split, step, text) for split in ("train", "eval") for step, text in texts(tmp_path, split)]
    assert [each[:2] for each in sent] == [("train", 2), ("train", 3), ("eval", 3)]
    for split, step, text in sent:
        lines = [line for line in read_completions(tmp_path) if (line["split"], line["step"]) == (split, step)]
        assert re.findall(r"Prompt: (.*)", text) == [line["prompt"] for line in lines]
        assert re.findall(r": reward (\S+),", text) == [f"{line['reward']:.4g}" for line in lines]


def test_tensorboard_shows_markup_as_text(tmp_path):
    reply = f"```\n# a\n\n<div>\n![b](c.png) **d**\n{HOSTILE}"
    with SummaryWriter(tmp_path) as writer:
        send_to_tensorboard([TensorBoardCallback(writer)], 5, "train", [completion(reply, 0.5, finished=False)])
    [(_, text)] = texts(tmp_path, "train")
    shown = re.fullmatch(r"<pre><code>([^<]*)</code></pre>", markdown_to_safe_html(text))
    assert html.unescape(shown[1]).splitlines() == [
        "Group 0, row 10: reward 0.5, rewards/exact 0.5, advantage 0, length 3, truncated",
        "Prompt: prompt 0",
        *("Completion: ```", "  # a", "", "  <div>", "  ![b](c.png) **d**", f"  {SPELT_OUT}"),
    ]


@pytest.mark.parametrize(
    ("strategy", "labels", "steps"),
    [("no", "1234", [1, 2, 3, 4]), ("steps", "1234", [1, 2, 3, 4]), ("epoch", "12", [2, 4])],
)
def test_the_notebook_table_shows_reward_and_length(strategy, labels, steps):
    class Shown(NotebookProgressCallback):
        def on_train_end(self, *args, **kwargs):
            tracker = self.training_tracker
            super().on_train_end(*args, **kwargs)
            self.html = tracker.html_code

    extra = {"callbacks": [shown := Shown()], "eval_dataset": ROWS[:1]}
    trainer = train(rows=ROWS[:4], max_steps=4, eval_strategy=strategy, eval_steps=2, extra=extra)
    heading, *rows = (re.findall(r"<t[hd]>(.*)</t[hd]>", row) for row in shown.html.split("</tr>")[:-1])
    rows = [dict(zip(heading, row, strict=False)) for row in rows]
    assert [row[heading[0]] for row in rows] == list(labels)
    for column, metric in {"Training Reward": "reward", "Training Length": "completions/mean_length"}.items():
        assert [row[column] for row in rows] == [f"{logged(trainer, metric)[step - 1]:.6f}" for step in steps]
    evaluated = [row["Reward"] for row in rows if row.get("Reward", "No Log") != "No Log"]
    assert evaluated == [f"{reward:.6f}" for reward in logged(trainer, "eval_reward")]
