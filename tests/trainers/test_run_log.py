"""What a run's logs write, print and send. The trackers here are stand-ins that record what they are given."""

import datetime
import io
import math
import sys
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

from tests.support.models import EOS, tiny_tokenizer
from tests.support.training import make_config
from tests.support.vision import IMAGE, READ_IMAGES, chat, image_rows, picture, vision_processor
from umbel.data.encoder import Encoder
from umbel.learning.logs import RunLog
from umbel.modeling.vision import Vision
from umbel.report.files import read_completions, read_metrics
from umbel.rollouts.completions import CompletionLog
from umbel.rollouts.groups import SampleInfo
from umbel.types import Completion, Group, Prompt, Sample
from umbel.utils.distributed import Ranks

HOSTILE = "[/bold][red]<b>x</b>:smile:\x1b[2J\x9b1m\u202e\r\ud800"
SPELT_OUT = r"[/bold][red]<b>x</b>:smile:\u001b[2J\u009b1m\u202e\u000d\ud800"


class Characters:
    """A tokenizer that can write anything."""

    def decode(self, ids, skip_special_tokens):
        return "".join(map(chr, ids))


@pytest.fixture(autouse=True)
def wide_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")


def make_log(folder, names=("exact", "brief"), tokenizer=None, rank=0, report_to=(), **options):
    args, ranks = make_config(output_dir=folder, log_completions=True, **options), Ranks(rank)
    args.report_to = list(report_to)
    log = RunLog(args, ranks)
    completions = CompletionLog(args, tokenizer or Characters(), names, log, ranks)

    def write(step, split, groups):
        completions.write(step, split, [[SampleInfo.of(each, 0, 0, 0) for each in group.samples] for group in groups])

    return SimpleNamespace(start=log.start, metrics=log.write, completions=write)


def sample(prompt, completion, row=None, **fields):
    return Sample(Prompt(list(map(ord, prompt)), row or {}, 7), Completion(list(map(ord, completion))), **fields)


def groups():
    scores = {"rewards": (1.0, 0.25), "reward": 1.25, "advantage": torch.tensor(-0.5)}
    return [Group([sample(f"ask{row}", f"say{row}{n}", **scores) for n in range(2)]) for row in range(2)]


def install_tracker(monkeypatch, name, is_open=True):
    logged, run = [], object() if is_open else None
    context = SimpleNamespace(current_run=SimpleNamespace(get=lambda: run))

    def table(columns, data):
        return [dict(zip(columns, row, strict=True)) for row in data]

    monkeypatch.setitem(
        sys.modules,
        name,
        SimpleNamespace(run=run, context_vars=context, log=logged.append, Table=table, Image=Image.open),
    )
    return logged


def test_a_line_holds_all_that_is_known_of_a_completion(tmp_path):
    tokenizer = tiny_tokenizer()
    row = {"prompt": "say ox", "answer": "007", "reward": "a column", "day": datetime.date(2020, 1, 2)}
    one = Sample(
        Prompt(tokenizer.encode("say ox"), row, index=5),
        Completion([*tokenizer.encode("ox"), EOS]),
        loss_mask=(True, False, True),
        extras={"turns": torch.tensor([1, 2])},
        rewards=(2.0, math.nan),
        reward=2.0,
        advantage=torch.tensor([1.0, 9.0, 2.0]),
    )
    make_log(tmp_path, tokenizer=tokenizer).completions(3, "eval_hard", [Group([one])])
    [line] = read_completions(tmp_path)
    del line["attempt"], line["time"]
    assert line == {
        "format_version": 4,
        "given_prompt": "say ox",
        "step": 3,
        "split": "eval_hard",
        "group": 0,
        "row": 5,
        "prompt": "say ox",
        "completion": "o[environment: x]",
        "reward": 2.0,
        "rewards": {"exact": 2.0, "brief": None},
        "advantage": 1.5,
        "token_advantages": [1.0, 9.0, 2.0],
        "finished": True,
        "length": 2,
        "columns": {"answer": "007", "reward": "a column", "day": "2020-01-02"},
        "extras": {"turns": [1, 2]},
        "images": [],
        "transcript": None,
    }


def test_a_resume_replaces_the_steps_that_it_repeats(tmp_path):
    for start, loss in ((0, 1.0), (1, 2.0)):
        log = make_log(tmp_path)
        log.start(start)
        for step in (start + 1, start + 2):
            log.metrics(step, {"loss": loss})
    assert [(line["step"], line["metrics"]["loss"]) for line in read_metrics(tmp_path)] == [(1, 1), (2, 2), (3, 2)]


def test_other_ranks_do_nothing(tmp_path, capsys, monkeypatch):
    sent = install_tracker(monkeypatch, "wandb")
    log = make_log(tmp_path, rank=1, report_to=["wandb"])
    log.start(0)
    log.metrics(1, {"loss": 0.0})
    log.completions(1, "train", groups())
    assert (list(tmp_path.iterdir()), capsys.readouterr().out, sent) == ([], "", [])


@pytest.mark.parametrize(
    ("options", "printed"),
    [
        ({"num_completions_to_print": None}, ["say00", "say01", "say10", "say11"]),
        ({"num_completions_to_print": 3}, ["say00", "say01", "say10"]),
        ({"num_completions_to_print": 0}, []),
        ({"num_completions_to_print": 2, "log_unique_prompts": True}, ["say00", "say10"]),
    ],
)
def test_the_options_limit_the_table_and_not_the_files(tmp_path, capsys, options, printed):
    make_log(tmp_path, **options).completions(1, "train", groups())
    assert [word for word in capsys.readouterr().out.split() if word.startswith("say")] == printed
    assert [line["group"] for line in read_completions(tmp_path)] == [0, 0, 1, 1]


def test_the_table_names_each_score(tmp_path, capsys):
    make_log(tmp_path).completions(12, "eval", groups())
    out = capsys.readouterr().out
    expected = ["Step 12, eval", "ask1", "reward 1.25", "exact 1", "brief 0.25", "advantage -0.5", "length 5"]
    assert [text for text in expected if text not in out] == []


def test_samples_without_rewards(tmp_path, capsys):
    make_log(tmp_path, names=[]).completions(1, "eval", [Group([sample("ask", "say"), sample("ask", "")])])
    assert "reward" not in capsys.readouterr().out
    assert [(line["reward"], line["rewards"]) for line in read_completions(tmp_path)] == [(None, {})] * 2


def test_a_hooks_own_rewards_are_numbered(tmp_path):
    make_log(tmp_path, names=[]).completions(1, "train", groups())
    assert next(read_completions(tmp_path))["rewards"] == {"reward_0": 1.0, "reward_1": 0.25}


def test_markup_and_escapes_stay_text(tmp_path, capsys, monkeypatch):
    sent = install_tracker(monkeypatch, "wandb")
    one = sample(HOSTILE, HOSTILE, {HOSTILE: HOSTILE}, rewards=(1.0,), reward=1.0)
    make_log(tmp_path, names=[HOSTILE], report_to=["wandb"]).completions(1, HOSTILE, [Group([one])])
    assert capsys.readouterr().out.count(SPELT_OUT) == 4  # the split, the prompt, the completion and the reward's name
    [row] = sent[0][f"completions/{SPELT_OUT}"]
    assert row["prompt"] == row["completion"] == row[f"columns/{SPELT_OUT}"] == SPELT_OUT


def test_a_terminal_that_knows_only_ascii(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), encoding="ascii"))
    make_log(tmp_path).completions(1, "train", [Group([sample("π", "é" * 3000)])])
    assert rb"\u03c0" in sys.stdout.buffer.getvalue()


@pytest.mark.parametrize(("name", "other"), [("wandb", "trackio"), ("trackio", "wandb")])
def test_a_tracker_gets_a_table_for_each_split(tmp_path, monkeypatch, name, other):
    sent, not_sent = install_tracker(monkeypatch, name), install_tracker(monkeypatch, other)
    log = make_log(tmp_path, report_to=[name], num_completions_to_print=1, log_unique_prompts=True)
    log.completions(4, "train", groups())
    log.completions(4, "eval", [Group([sample("a", "b", {"answer": 1}), sample("c", "d", extras={"tool": [1]})])])
    train, evaluation = sent
    assert (train["train/global_step"], not_sent) == (4, [])
    assert [(row["completion"], row["rewards/brief"]) for row in train["completions/train"]] == [
        ("say00", 0.25),
        ("say10", 0.25),
    ]
    assert [(row["columns/answer"], row["extras/tool"]) for row in evaluation["completions/eval"]] == [
        ("1", None),
        (None, "[1]"),
    ]


@pytest.mark.parametrize("name", ["wandb", "trackio"])
def test_a_tracker_with_no_open_run_is_left_alone(tmp_path, monkeypatch, name):
    sent = install_tracker(monkeypatch, name, is_open=False)
    make_log(tmp_path, report_to=[name]).completions(0, "eval", groups())
    assert (sent, len(list(read_completions(tmp_path)))) == ([], 4)


def log_images(folder, rows, family="smolvlm", steps=1, **options):
    processor = vision_processor(family)
    encoder = Encoder(processor.tokenizer, processor=processor, vision=Vision(processor, IMAGE))
    prompts = [encoder.encode(row, index) for index, row in enumerate(rows)]
    log = make_log(folder, tokenizer=processor.tokenizer, **options)
    for step in range(steps):
        log.completions(step, "train", [Group([Sample(each, Completion([7])) for _ in "ab"]) for each in prompts])
    return list(read_completions(folder))[::2]


@pytest.mark.parametrize("family", READ_IMAGES)
def test_a_logged_prompt_shows_where_each_image_stands(tmp_path, capsys, family):
    prompts = [line["prompt"] for line in log_images(tmp_path, image_rows(), family)]
    assert prompts == ["u:[image]what a:"] * 2 + ["u:say yak a:", "u:[image]or[image]which a:"]
    assert capsys.readouterr().out.count("u:[image]what") == 2  # the second is not "(same)"


def test_each_distinct_image_is_stored_once_and_small(tmp_path):
    rows = [*image_rows(), {"prompt": chat("what"), "image": picture(4, (1000, 500))}]
    (one,), (two,), none, (three, again), (large,) = (
        line["images"] for line in log_images(tmp_path, rows, steps=2)[:5]
    )
    stored = {path.name: Image.open(path) for path in (tmp_path / "_completions/images").iterdir()}
    assert (none, again, sorted(stored)) == ([], one, sorted([one, two, three, large]))
    assert (stored[three].size, stored[large].size) == ((16, 40), (256, 128))
    assert stored[two].getpixel((12, 8)) == pytest.approx(picture(2).getpixel((12, 8)), abs=12)


def test_images_and_bytes_in_columns_are_only_mentioned(tmp_path):
    picture(1).save(file := io.BytesIO(), "BMP")
    row = {"prompt": chat("what"), "images": [picture(1), file.getvalue()], "mask": {"bytes": bytes(10**6)}}
    [line] = log_images(tmp_path, [row])
    assert line["columns"] == {"images": ["[image]", "[image]"], "mask": {"bytes": "[1,000,000 bytes]"}}


@pytest.mark.parametrize("name", ["wandb", "trackio"])
def test_a_tracker_gets_each_prompts_thumbnails(tmp_path, monkeypatch, name):
    sent = install_tracker(monkeypatch, name)
    log_images(tmp_path, image_rows(), report_to=[name], log_unique_prompts=True)
    sizes = [[image.size for image in row["images"]] for row in sent[0]["completions/train"]]
    assert sizes == [[(24, 16)], [(24, 16)], [], [(16, 40), (24, 16)]]


def test_without_log_multimodal_no_image_is_kept_and_none_is_merged(tmp_path, monkeypatch):
    sent = install_tracker(monkeypatch, "wandb")
    log_images(tmp_path, image_rows(), report_to=["wandb"], log_unique_prompts=True, log_multimodal=False)
    assert [path.name for path in (tmp_path / "_completions").iterdir()] == ["train.jsonl"]
    assert ["images" in row for row in sent[0]["completions/train"]] == [False] * 4
