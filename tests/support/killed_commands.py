"""Each command that writes files, killed at seeded points and then repeated. Each attempt is a fork of this process."""

import itertools
import json
import os
import random
import shutil
import signal
import sys
from functools import partial
from pathlib import Path

import torch

from tests.support.heap import freeze_heap
from tests.support.victim import in_a_fork
from umbel.cli import main
from umbel.report import read_metrics

PROMPTS = (
    "--dataset_name prompts.csv --prompt_column Question --reward_funcs scores.py:spread --max_completion_length 4"
)
TRAINING = "--model_name_or_path model --use_cpu --bf16 false --max_steps 2 --save_steps 1 --logging_steps 1"
PAIRS = "--dataset_name pairs.csv --chosen_column better --rejected_column worse --learning_rate 0.01"
# Each writes to `out`, in which an earlier result lies already. The file shows whether it ended as an unbroken one.
COMMANDS = {
    "grpo": (
        f"grpo {TRAINING} {PROMPTS} --num_generations 4 --learning_rate 0.01 --output_dir out",
        "model.safetensors",
    ),
    "dpo": (
        f"dpo {TRAINING} {PAIRS} --use_peft --precompute_ref_log_probs --output_dir out",
        "adapter_model.safetensors",
    ),
    "merge": ("merge dpo --output_dir out/merged", "merged/model.safetensors"),
    "eval": (
        f"eval --model_name_or_path grpo --baseline model {PROMPTS} --use_cpu --output out/result.json",
        "result.json",
    ),
    "report": ("report grpo --output out/report.html", "report.html"),
}
EARLIER = {"model.safetensors": "earlier weights", "config.json": "{}", "result.json": "{}", "report.html": "earlier"}


def attempt(command, moment=None):
    passed = itertools.count()

    def watch(event, arguments):
        is_write = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir") or (event == "open" and arguments[2] & 3)
        if is_write and "out" in Path(str(arguments[0])).parts and next(passed) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    main(command.split())
    Path("moments").write_text(str(next(passed)))


def result(name):
    path = Path("out", COMMANDS[name][1])
    return json.loads(path.read_text())["comparison"] if name == "eval" else path.read_bytes()


def prepare():
    shutil.rmtree("out", ignore_errors=True)
    Path("out").mkdir()
    for name, text in EARLIER.items():
        Path("out", name).write_text(text)


def survive(name, draw, kills):
    command, written = COMMANDS[name]
    prepare()
    assert in_a_fork(partial(attempt, command)) == 0
    expected, moments = result(name), int(Path("moments").read_text())
    Path("out").rename(name)
    # Half of the kills fall into the last save, which replaces the earlier model.
    for moment in (draw.randrange(max(moments - 30, 0) * (each % 2), moments) for each in range(kills)):
        prepare()
        assert in_a_fork(partial(attempt, command, moment)) == -signal.SIGKILL, (name, moment)
        if written in EARLIER and name != "grpo":
            assert Path("out", written).read_text().strip().endswith((EARLIER[written], "}", "</html>")), (name, moment)
        assert in_a_fork(partial(attempt, command)) == 0, (name, moment)
        assert result(name) == expected, (name, moment)
        kept = [path for path in Path("out").rglob("model.safetensors") if path.read_bytes() == b"earlier weights"]
        assert len(kept) == 1 and kept[0].with_name("config.json").read_text() == "{}", (name, moment)
        if "--max_steps" in command:
            assert [line["step"] for line in read_metrics("out") if "loss" in line["metrics"]] == [1, 2], (name, moment)


if __name__ == "__main__":
    import peft  # noqa: F401 - so that no fork imports it again

    import umbel.scripts.eval.run
    import umbel.scripts.merge  # noqa: F401

    torch.set_num_threads(1)
    freeze_heap()
    draw = random.Random(0)
    for name in COMMANDS:
        survive(name, draw, kills=int(sys.argv[1]))
    print("survived")
