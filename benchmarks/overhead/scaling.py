"""Measure Umbel's own overhead over a long run, and with ten times the rows, rollout size or completion length.

The model is tiny, so that it does not hide the overhead.
"""

import json
import resource
import subprocess
import sys
import tempfile
import time
from statistics import fmean, median

import torch
from transformers import TrainerCallback

from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.training import make_config, spread_reward
from umbel import GRPOTrainer

BASE = {"rows": 10_000, "generation_batch_size": 64, "max_completion_length": 32, "max_steps": 40}
RUNS = {
    "base": {},
    "10 × the rows": {"rows": 100_000},
    "10 × the rollout": {"generation_batch_size": 640, "max_steps": 80},
    "10 × the completion length": {"max_completion_length": 320, "max_steps": 16},
}
LONG_RUN = {"generation_batch_size": 8, "max_completion_length": 4, "max_steps": 2000}


def megabytes() -> float:
    return resource.getrusage(0).ru_maxrss / 1024


class Recorder(TrainerCallback):
    def __init__(self):
        self.times, self.memory = [], []

    def on_train_begin(self, *_, **__):
        self.on_step_end()

    def on_step_end(self, *_, **__):
        self.times.append(time.perf_counter())
        self.memory.append(megabytes())


def measure(rows: int, **settings) -> dict:
    torch.set_num_threads(1)
    dataset = [{"prompt": f"say {number:b}".replace("0", "x").replace("1", "y")} for number in range(rows)]
    model, recorder, before = tiny_model(vocab_size=64), Recorder(), megabytes()
    with tempfile.TemporaryDirectory() as folder:
        never = {"generation_kwargs": {"eos_token_id": 64}, "optim": "adamw_torch", "learning_rate": 1e-4}
        config = make_config(output_dir=folder, beta=0.01, logging_steps=10, shuffle_dataset=True, **never, **settings)
        began = time.perf_counter()
        GRPOTrainer(
            model, spread_reward, config, dataset, processing_class=tiny_tokenizer(), callbacks=[recorder]
        ).train()
    seconds = [after - earlier for earlier, after in zip(recorder.times, recorder.times[1:], strict=False)]
    return {
        "start": recorder.times[0] - began,
        "seconds": seconds,
        "memory": [each - before for each in recorder.memory[1:]],
    }


def in_a_process(settings: dict) -> dict:
    command = [sys.executable, "-m", "benchmarks.overhead.scaling", json.dumps(BASE | settings)]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL).splitlines()[-1])


def main() -> None:
    run = in_a_process(LONG_RUN)
    print("| Steps | Median step (ms) | Peak memory beyond the model and data (MB) |\n|---|---|---|")
    for start in range(0, 2000, 500):
        step = median(run["seconds"][start : start + 500])
        print(f"| {start + 1} to {start + 500} | {1000 * step:.1f} | {run['memory'][start + 499]:.0f} |")
    print("\n| Run | Start (s) | Mean step (ms) | Peak memory beyond the model and data (MB) |\n|---|---|---|---|")
    for name, settings in RUNS.items():
        run = in_a_process(settings)
        print(f"| {name} | {run['start']:.2f} | {1000 * fmean(run['seconds']):.0f} | {run['memory'][-1]:.0f} |")


if __name__ == "__main__":
    print(json.dumps(measure(**json.loads(sys.argv[1])))) if sys.argv[1:] else main()
