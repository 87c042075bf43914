"""Pin the Umbel that is imported: `python -m tests.release.pin FOLDER`, with the release first on the path."""

import json
import os
import shutil
import sys
from pathlib import Path

from safetensors.torch import save_file

from tests.release.runs import RUNS, RUNS_BY_NAME, SAVED_STEP, make_run, make_run_by_name
from tests.release.surface import surface
from tests.support.composites import store_composite
from tests.support.models import tiny_model


def write_surface(path):
    """One entry on each line, so that a difference is easy to read."""

    def section(entries):
        return ",\n".join(f"{json.dumps(name)}: {json.dumps(entries[name])}" for name in sorted(entries))

    sections = (f'"{name}": {{\n{section(entries)}\n}}' for name, entries in surface().items())
    path.write_text("{" + ",\n".join(sections) + "}\n")


def write_runs():
    small = {"hidden_size": 8, "num_hidden_layers": 1, "intermediate_size": 12, "head_dim": 4}
    for seed, name in enumerate(["student", "teacher"]):
        tiny_model(seed=seed, **small).save_pretrained(name)
    store_composite("qwen3_5", "tower")
    for name in RUNS + RUNS_BY_NAME:
        make, source = (make_run, Path()) if name in RUNS else (make_run_by_name, "tower")
        trainer = make(name, source, output_dir=name, save_strategy="steps", save_steps=SAVED_STEP)
        trainer.train()
        trained = {key: each.detach() for key, each in trainer.model.named_parameters() if each.requires_grad}
        save_file(trained, f"{name}/final.safetensors")
        for later in set(Path(name).glob("checkpoint-*")) - {Path(name, f"checkpoint-{SAVED_STEP}")}:
            shutil.rmtree(later)
        for card in Path(name).rglob("README.md"):  # no resume reads a model card
            card.unlink()


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True)
    os.chdir(sys.argv[1])  # so that no file holds an absolute path
    write_surface(Path("surface.json"))
    write_runs()
