"""What a release stored opens whole."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests.release.runs import RUNS, SAVED_STEP, make_run
from tests.support.models import flat, relative_error
from tests.support.training import logged
from umbel import GRPOConfig, KTOConfig, MiniLLMConfig
from umbel.report import read_metrics

RELEASE = Path(__file__).parent / "f96c4dd"
WRITTEN_WITH = json.loads((RELEASE / "student" / "config.json").read_text())["transformers_version"]


@pytest.mark.parametrize("name", RUNS)
def test_a_released_checkpoint_resumes_to_the_weights_that_the_release_reached(name, tmp_path):
    folder = shutil.copytree(RELEASE / name, tmp_path / name)
    expected, before = load_file(folder / "final.safetensors"), list(read_metrics(folder))
    trainer = make_run(name, RELEASE, output_dir=folder)
    start = flat(map(trainer.model.get_parameter, expected))
    trainer.train(resume_from_checkpoint=True)

    moved = flat(map(trainer.model.get_parameter, expected)) - start
    assert relative_error(moved, flat(expected.values()) - start) < 1e-4
    for metric in ("loss", "num_tokens"):
        released = [line["metrics"][metric] for line in before if metric in line["metrics"]]
        assert logged(trainer, metric) == pytest.approx(released, rel=1e-3, abs=1e-5)
        assert len([line for line in read_metrics(folder) if metric in line["metrics"]]) == len(released)


@pytest.mark.skipif(transformers.__version__ != WRITTEN_WITH, reason="the cache is keyed on the whole model config")
def test_a_released_reference_cache_is_read_and_not_made_again(tmp_path):
    folder = shutil.copytree(RELEASE / "kto", tmp_path / "kto")
    stored = {path: path.stat().st_mtime_ns for path in (folder / "_reference_cache").iterdir()}
    make_run("kto", RELEASE, output_dir=folder)
    assert {path: path.stat().st_mtime_ns for path in (folder / "_reference_cache").iterdir()} == stored


@pytest.mark.parametrize(("name", "kind"), [("grpo", GRPOConfig), ("kto", KTOConfig), ("minillm", MiniLLMConfig)])
def test_a_released_config_unpickles(name, kind):
    args = torch.load(RELEASE / name / f"checkpoint-{SAVED_STEP}" / "training_args.bin", weights_only=False)
    assert (type(args), args.max_steps, args.learning_rate) == (kind, 7, 3e-3)
