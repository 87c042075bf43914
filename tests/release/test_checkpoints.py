"""What a release stored opens whole."""

import json
import shutil

import pytest
import torch
import transformers
from peft import get_peft_model_state_dict
from safetensors.torch import load_file

import umbel
from tests.release.runs import RELEASES, RUNS, RUNS_BY_NAME, SAVED_STEP, make_run, make_run_by_name
from tests.support.models import flat, relative_error
from tests.support.training import logged
from umbel.report import read_metrics

STORED = [(release, name) for release in RELEASES for name in RUNS if (release / name).exists()]
STORED += [(RELEASES[-1], name) for name in RUNS_BY_NAME]  # test_text_only.py resumes those of the first release


def label(value):
    return getattr(value, "name", None)


@pytest.mark.filterwarnings("error:In .* was .* and now it is")
@pytest.mark.parametrize(("release", "name"), STORED, ids=label)
def test_a_released_checkpoint_resumes_to_the_weights_that_the_release_reached(release, name, tmp_path, monkeypatch):
    monkeypatch.chdir(release)  # an adapter names its base by a relative path
    folder = shutil.copytree(release / name, tmp_path / name)
    expected, before = load_file(folder / "final.safetensors"), list(read_metrics(folder))
    make, source = (make_run, release) if name in RUNS else (make_run_by_name, "tower")
    upgrade = {"model_init_kwargs": {"dtype": "float32"}} if "bf16" in name else {}  # as CHANGELOG.md says
    trainer = make(name, source, output_dir=folder, **upgrade)
    tolerance = 0.2 if "bf16" in name else 1e-4  # bf16 rounds differently from one processor to the next
    start = flat(map(trainer.model.get_parameter, expected))
    trainer.train(resume_from_checkpoint=True)

    moved = flat(map(trainer.model.get_parameter, expected)) - start
    assert relative_error(moved, flat(expected.values()) - start) < tolerance
    for metric in ("loss", "num_tokens"):
        released = [line["metrics"][metric] for line in before if metric in line["metrics"]]
        assert logged(trainer, metric) == pytest.approx(released, rel=10 * tolerance, abs=tolerance / 10)
        assert len([line for line in read_metrics(folder) if metric in line["metrics"]]) == len(released)


@pytest.mark.filterwarnings("error:In .* was .* and now it is")
def test_an_adapter_that_was_trained_on_an_fp32_base_resumes_on_the_bf16_one(tmp_path, monkeypatch):
    monkeypatch.chdir(RELEASES[1])
    folder = shutil.copytree("tower-lora-bf16", tmp_path / "run")
    stored = load_file(folder / f"checkpoint-{SAVED_STEP}" / "adapter_model.safetensors")
    trainer = make_run_by_name("tower-lora-bf16", "tower", output_dir=folder, max_steps=SAVED_STEP)
    trainer.train(resume_from_checkpoint=True)

    assert trainer.model.get_input_embeddings().weight.dtype == torch.bfloat16
    loaded = get_peft_model_state_dict(trainer.model)
    assert torch.equal(flat(loaded[name] for name in stored), flat(stored.values()))


@pytest.mark.parametrize("release", RELEASES, ids=label)
def test_a_released_reference_cache_is_read_and_not_made_again(release, tmp_path):
    if transformers.__version__ != json.loads((release / "student/config.json").read_text())["transformers_version"]:
        pytest.skip("the cache is keyed on the whole model config")
    folder = shutil.copytree(release / "kto", tmp_path / "kto")
    stored = {path: path.stat().st_mtime_ns for path in (folder / "_reference_cache").iterdir()}
    make_run("kto", release, output_dir=folder)
    assert {path: path.stat().st_mtime_ns for path in (folder / "_reference_cache").iterdir()} == stored


@pytest.mark.parametrize(("release", "name"), [each for each in STORED if "lora" not in each[1]], ids=label)
def test_a_released_config_unpickles(release, name):
    args = torch.load(release / name / f"checkpoint-{SAVED_STEP}" / "training_args.bin", weights_only=False)
    assert type(args) is getattr(umbel, type(args).__name__)
    assert type(args).__name__.lower() == f"{'grpo' if name in RUNS_BY_NAME else name}config"
    assert (args.max_steps, args.learning_rate) == (7, 3e-3)
