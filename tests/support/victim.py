"""A run that is killed: each of its attempts is a fork of this process, which has imported everything already."""

import os
import random
import signal
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from transformers import TrainerCallback

from tests.support.models import flat
from tests.support.training import ROWS, make_trainer
from umbel.trainers.base.checkpoints import last_whole_checkpoint

STEPS = 8
OPTIONS = {
    "steps_per_generation": 3,
    "gradient_accumulation_steps": 2,
    "per_device_train_batch_size": 4,
    "beta": 0.2,
    "sync_ref_model": True,
    "ref_model_sync_steps": 2,
    "shuffle_dataset": True,
    "optim": "adamw_torch",
    "learning_rate": 1e-3,
    "lr_scheduler_type": "linear",
    "max_steps": STEPS,
    "save_strategy": "steps",
    "save_steps": 1,
    "save_total_limit": 1,
    "log_completions": True,
}


def attempt(folder, kill_after=None):
    """Train or resume, and die at the `kill_after`-th moment: a forward pass, or a file being written or removed."""
    trainer, moments = make_trainer(rows=ROWS[:7], output_dir=folder, **OPTIONS), iter(range(1, 10**9))

    def moment(kind):
        if next(moments) == kill_after:
            os.write(report, f"{kind}\n".encode())
            os.kill(os.getpid(), signal.SIGKILL)

    def watch(event, arguments):
        if event in ("open", "os.remove", "os.rmdir") and (event != "open" or "checkpoint-" in str(arguments[0])):
            moment("saving")

    class Arm(TrainerCallback):
        def on_train_begin(self, *_, **__):
            sys.addaudithook(watch)

    checkpoint = None
    with suppress(ValueError):
        checkpoint = last_whole_checkpoint(folder)
    report = os.open(folder / "kills.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(report, f"from {checkpoint.name.rpartition('-')[2] if checkpoint else 0}\n".encode())
    trainer.model.register_forward_hook(lambda *_: moment("training"))
    trainer.add_callback(Arm)
    trainer.train(checkpoint)
    torch.save(flat(trainer.model.parameters()), folder / "weights.pt")


def in_a_fork(work):
    if not (child := os.fork()):
        work()
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


if __name__ == "__main__":
    root, draw = Path(sys.argv[1]), random.Random(0)
    for name in ("unbroken", "killed"):
        (root / name).mkdir()
    assert in_a_fork(lambda: attempt(root / "unbroken")) == 0
    while status := in_a_fork(partial(attempt, root / "killed", draw.randint(1, 70))):
        assert status == -signal.SIGKILL
