"""Check that Umbel and TRL reach the same weights after three steps of each trainer, for each option they share.

Most steps are one micro-batch, where TRL's mean over a micro-batch equals Umbel's mean over a step. Each trainer has a
module in this package, with a list of `CASES` and a `build` function that creates the trainer for a case.
"""

import argparse
import gc
import importlib
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import flat, relative_error, tiny_model

TOLERANCE = 1e-3
TRAINERS = ("grpo", "kto", "sft", "dpo", "rloo", "distillation", "reward")
PLAIN = {
    "use_cpu": True,
    "bf16": False,
    "optim": "sgd",
    "learning_rate": 0.03,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0.0,
    "max_steps": 3,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
}
NOT_COMPARED = ("epoch", "step", "step_time")


def cases(trainers: list[str]) -> Iterator[tuple[str, object, dict]]:
    for name in trainers:
        module = importlib.import_module(f"benchmarks.differential.{name}")
        yield from ((name, module, case) for case in module.CASES)


def train_all(library_name: str, folder: Path, trainers: list[str]) -> None:
    library, results = importlib.import_module(library_name), {}
    gc.freeze()  # Trainer collects garbage before each run, which would take longer than the run
    for number, (_, module, case) in enumerate(cases(trainers)):
        trainer = module.build(library, folder, PLAIN | {"output_dir": str(folder / "run")}, dict(case))
        start = flat(trainer.model.parameters())
        trainer.train()
        results[f"{number}/update"] = flat(trainer.model.parameters()) - start
        logs = trainer.state.log_history[:-1]
        for name in {name for entry in logs for name in entry}.difference(NOT_COMPARED):
            values = [entry[name] for entry in logs if entry.get(name) is not None]
            results[f"{number}/{name}"] = torch.tensor(values, dtype=torch.float64)
    save_file(results, folder / f"{library_name}.safetensors")


def compare(trl_python: str, folder: Path, trainers: list[str]) -> bool:
    tiny_model("llama").save_pretrained(folder / "llama")
    tiny_model("mixtral", router_aux_loss_coef=0.3).save_pretrained(folder / "mixtral")
    tiny_model(seed=3, initializer_range=1.0).save_pretrained(folder / "other")
    from tests.support.vision import vision_model, vision_processor  # TRL's environment cannot import it

    for part in (vision_model(), vision_processor()):
        part.save_pretrained(folder / "sees")
    for library, python in (("umbel", sys.executable), ("trl", trl_python)):
        command = [
            python,
            "-m",
            "benchmarks.differential.run",
            "--train",
            library,
            str(folder),
            "--trainers",
            *trainers,
        ]
        if (done := subprocess.run(command, capture_output=True, text=True, check=False)).returncode:
            sys.exit(f"{library} failed:\n{done.stderr[-3000:]}")

    ours, theirs = (load_file(folder / f"{library}.safetensors") for library in ("umbel", "trl"))
    errors = []
    for number, (name, _, case) in enumerate(cases(trainers)):
        errors.append(relative_error(ours[f"{number}/update"], theirs[f"{number}/update"]))
        shared = [key for key in theirs if key.startswith(f"{number}/") and not key.endswith("/update")]
        differing = [key.partition("/")[2] for key in shared if not agree(ours.get(key), theirs[key])]
        note = f"  metrics that differ: {', '.join(sorted(differing))}" if differing else ""
        print(f"{'ok  ' if errors[-1] < TOLERANCE else 'FAIL'} {errors[-1]:.1e}  {name} {case}{note}")
    print(f"\n{len(errors)} cases; the largest relative difference between the updates is {max(errors):.1e}.")
    return all(error < TOLERANCE for error in errors)


def agree(ours, theirs) -> bool:
    return ours is not None and ours.shape == theirs.shape and torch.allclose(ours, theirs, TOLERANCE, 1e-5)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    mode = parser.add_mutually_exclusive_group(required=True)
    mode.add_argument("--trl-python", help="the Python of an environment that has TRL")
    mode.add_argument("--train", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--trainers", nargs="+", choices=TRAINERS, default=list(TRAINERS))
    arguments = parser.parse_args()
    if arguments.train:
        train_all(arguments.train[0], Path(arguments.train[1]), arguments.trainers)
    else:
        with tempfile.TemporaryDirectory() as temporary:
            sys.exit(not compare(arguments.trl_python, Path(temporary), arguments.trainers))
