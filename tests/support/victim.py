"""Runs that are stopped by signals: each attempt is a fork of this process, which has imported everything already."""

import itertools
import os
import random
import signal
import sys
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from transformers import TrainerCallback

from tests.support.agents import Talking, agent_trainer, chat_model, talking
from tests.support.distillation import make_distiller
from tests.support.feedback import make_kto
from tests.support.heap import freeze_heap
from tests.support.models import flat
from tests.support.training import ROWS, make_trainer, spread_reward
from umbel.report import read_metrics
from umbel.trainers.checkpoints.folder import RunFolder

STEPS = 6
SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT]
OPTIONS = {
    "gradient_accumulation_steps": 2,
    "per_device_train_batch_size": 4,
    "shuffle_dataset": True,
    "optim": "adamw_torch",
    "learning_rate": 1e-3,
    "lr_scheduler_type": "linear",
    "max_steps": STEPS,
    "save_strategy": "steps",
    "save_steps": 2,
    "save_total_limit": 1,
}
MOVING = {"sync_ref_model": True, "ref_model_sync_steps": 2}
REUSED = {"rows": ROWS[:7], "steps_per_generation": 3, "log_completions": True}
ONLINE = {"rows": ROWS, "extra": {"reward_funcs": spread_reward}, "max_completion_length": 6, "reward_threshold": 1.0}
AGENT = {"environment_factory": Talking, "steps_per_generation": 3, "log_completions": True} | talking()
TRAINERS = {
    "GRPO": partial(make_trainer, beta=0.2, **MOVING, **REUSED),
    "MiniLLM": partial(make_distiller, gamma=1.0, extra={"pretrain_dataset": ["a b", "the fox", "an ox"]}, **REUSED),
    "KTO": partial(make_kto, **MOVING),
    "online KTO": partial(make_kto, **ONLINE),
    "agent": lambda **options: agent_trainer(None, None, chat_model(), **AGENT | options),
}
# How many of each kind of moment an attempt may pass before its signal. A pass is a moment, as is a file.
MOMENTS = {"training": 40, "saving": 30, "the last step": 3}


def attempt(name, folder, number=None, when=None, after=0):
    """Train or resume, and get the signal `number` at moment `after` of the kind `when`."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    trainer, passed = TRAINERS[name](output_dir=folder, **OPTIONS), itertools.count()

    def moment(kind):
        if kind == when and next(passed) == after:
            os.write(report, f"{signal.Signals(number).name} in {kind}\n".encode())
            os.kill(os.getpid(), number)

    def watch(event, arguments):
        if event in ("open", "os.remove", "os.rmdir") and (event != "open" or "checkpoint-" in str(arguments[0])):
            moment("saving")

    class Arm(TrainerCallback):
        def on_train_begin(self, *_, **__):
            sys.addaudithook(watch)

    checkpoint = None
    with suppress(ValueError):
        checkpoint = RunFolder(folder).last_whole_checkpoint()
    report = os.open(folder / "events.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(report, f"from {checkpoint.name.rpartition('-')[2] if checkpoint else 0}\n".encode())
    trainer.model.register_forward_hook(
        lambda *_: moment("the last step" if trainer.state.global_step == STEPS - 1 else "training")
    )
    trainer.add_callback(Arm)
    trainer.train(bool(checkpoint))
    torch.save(flat(trainer.model.parameters()), folder / "weights.pt")


def in_a_fork(work):
    if not (child := os.fork()):
        status = 1
        try:
            # After a fork, PyTorch rebuilds its thread pool on first use, which is not thread-safe.
            torch.set_num_threads(1)
            work()
            status = 0
        except SystemExit as ending:
            status = ending.code
        except BaseException:
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def survive(name, root, draw):
    """One run, interrupted until it gets through. Raise unless it ends as an unbroken one, and count its signals."""
    unbroken, folder = root / name / "unbroken", root / name / f"run-{draw.getrandbits(32)}"
    if not unbroken.exists():
        unbroken.mkdir(parents=True)
        assert in_a_fork(partial(attempt, name, unbroken)) == 0
    folder.mkdir()
    while True:
        number, when = draw.choice(SIGNALS), draw.choice(list(MOMENTS))
        if not (status := in_a_fork(partial(attempt, name, folder, number, when, draw.randrange(MOMENTS[when])))):
            break
        assert status in (-number, 128 + number), f"{name} ended with {status} after {number!r} in {when}"

    def losses(run):
        return [(line["step"], line["metrics"]["loss"]) for line in read_metrics(run) if "loss" in line["metrics"]]

    events = (folder / "events.txt").read_text().splitlines()
    starts = [int(event.split()[1]) for event in events if event.startswith("from")]
    assert starts == sorted(starts), f"{name} lost a checkpoint that had been whole: {events}"
    assert torch.equal(torch.load(folder / "weights.pt"), torch.load(unbroken / "weights.pt")), f"{name}: {events}"
    assert losses(folder) == losses(unbroken) and len(losses(folder)) == STEPS, f"{name}: {events}"
    return Counter(event for event in events if event.startswith("SIG"))


def signals_survived(root, at_least):
    """For each trainer, the count of each kind of signal."""
    draw, counts = random.Random(0), {name: Counter() for name in TRAINERS}
    for name, count in counts.items():
        while count.total() < at_least / len(TRAINERS):
            count += survive(name, root, draw)
    return counts


if __name__ == "__main__":
    freeze_heap()
    print(sum(signals_survived(Path(sys.argv[1]), at_least=8).values(), Counter()).total())
