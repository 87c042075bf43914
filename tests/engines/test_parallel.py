"""Two processes under each distributed backend, compared with one process, which other tests compare with oracles."""

import functools
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForSequenceClassification

from tests.engines.parallel import ENGINES, SHARDING, cases, in_4_bits, load_saved, run
from tests.engines.talks import assert_trained_as_oracle
from tests.engines.weights import weights
from tests.support.distillation import tiny_teacher
from tests.support.launch import free_port, run_on_two_ranks
from tests.support.models import relative_error, tiny_config, tiny_model, tiny_tokenizer
from tests.support.training import WORDS
from tests.support.vision import vision_model, vision_processor

WRAPPERS = {"ddp": "DistributedDataParallel", "fsdp2": "FSDP"}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parallel")
    models = {"tied": tiny_model("llama-tied"), "teacher": tiny_teacher("llama-tied")}
    models["wide"] = tiny_model(hidden_size=64, intermediate_size=64)
    models["hybrid"] = tiny_model("qwen3.5-delta-net")
    models["judge"] = AutoModelForSequenceClassification.from_config(tiny_config(num_labels=1))
    for name, model in models.items():
        for part in (model, tiny_tokenizer()):
            part.save_pretrained(folder / name)
    for part in (vision_model(), vision_processor()):
        part.save_pretrained(folder / "sees")
    return folder


@pytest.fixture(scope="module")
def alone(root):
    return functools.cache(lambda name: run(cases(1, root / "alone")[name], name, root / "alone"))


@pytest.fixture(
    scope="module",
    params=[pytest.param(each, marks=[pytest.mark.exhaustive] * (each in ("zero1", "zero2"))) for each in ENGINES],
)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def ranks(engine, root, request):
    url = request.getfixturevalue("servers")["tied"].url if engine in SHARDING else "none"
    (root / engine).mkdir()
    return run_on_two_ranks("tests.engines.parallel", root / engine, engine, url)


@pytest.mark.parametrize("name", cases(1, Path()))
def test_two_processes_reach_the_weights_of_one(engine, ranks, alone, root, name):
    first, second, expected = ranks[0][name], ranks[1][name], alone(name)
    assert torch.equal(first["weights"], second["weights"])
    assert relative_error(first["update"], expected["update"]) < 1e-4
    assert first["losses"] == pytest.approx(expected["losses"], rel=1e-3, abs=1e-5, nan_ok=True)
    assert (first["fast"], first["skipped"]) == (expected["fast"], expected["skipped"])
    assert torch.equal(weights(load_saved(root / engine, name)), first["weights"])

    assert (first["world"], expected["world"]) == (2, 1)
    assert first["wrapper"].startswith(WRAPPERS.get(engine, "DeepSpeedEngine"))
    assert first["zero"] == (engine.startswith("zero") and int(engine[-1]))
    assert first["optimized"] / expected["optimized"] == pytest.approx(1 if engine == "ddp" else 0.5, abs=0.02)
    assert first["shares"] == pytest.approx([0.5 if engine in SHARDING else 1] * len(first["shares"]), abs=0.02)
    # Under sharding, an adapter's reference has no model of its own.
    has_frozen = len(expected["shares"]) > 1
    assert len(first["shares"]) == len(expected["shares"]) - (has_frozen and engine in SHARDING and "lora" in name)


def test_a_loss_that_is_not_finite_shows_in_the_log_and_not_in_the_weights(ranks):
    result = ranks[0]["grpo-poisoned"]
    assert [math.isnan(loss) for loss in result["losses"]] == [False, False, True, False, False]
    assert result["skipped"] == [1]
    assert result["weights"].isfinite().all()


def test_a_resume_ends_on_the_same_weights(ranks):
    assert [name for name, pair in ranks[0]["resumed"].items() if not torch.equal(*pair)] == []


def test_an_error_in_one_ranks_loss_stops_both(ranks):
    assert all("division by zero" in results["failure"] for results in ranks)


def test_4_bit_weights_train_under_fsdp2(engine, ranks, root):
    if engine != "fsdp2":
        pytest.skip("it runs under FSDP2 alone")
    (update, kl), (expected, expected_kl) = ranks[0]["4-bit"], in_4_bits(1, root / "alone")
    assert relative_error(update, expected) < 1e-4
    assert kl == pytest.approx(expected_kl, abs=1e-5)


def test_a_sharded_model_cannot_sample_ungathered(engine, ranks):
    assert ("needs the whole model" in ranks[0]["ungathered"]) == (engine in SHARDING)


def test_in_bf16_the_reference_starts_as_the_policy_and_the_losses_stay_close(ranks, alone):
    for name, result in ranks[0]["bf16"].items():
        assert result["losses"][:2] == pytest.approx(alone(name)["losses"][:2], rel=0.25 if name == "minillm" else 0.02)


def test_vllm_holds_the_current_weights_of_a_sharded_model(engine, ranks):
    results = ranks[0].get("vllm", {})
    assert len(results) == 3 * (engine in SHARDING)
    assert all(result["gap"] < 2e-3 and result["moved"] > 0.02 for result in results.values()), results


def test_episodes_on_vllm_train_under_fsdp2(engine, ranks):
    if engine != "fsdp2":
        pytest.skip("it runs under FSDP2 alone")
    assert_trained_as_oracle(ranks[0]["episodes"])


def test_the_shipped_zero3_config_runs_the_minillm_example(root):
    (root / "prompts.csv").write_text("prompt\n" + "".join(f"say {word}\n" for word in WORDS))
    launch = f"--config_file examples/accelerate/zero3.yaml --num_processes 2 --main_process_port {free_port()}"
    flags = f"--model_name_or_path {root}/tied --teacher_model_name_or_path {root}/teacher --output_dir {root}/launched"
    sizes = f"--dataset_name {root}/prompts.csv --max_steps 2 --max_completion_length 4 --gradient_accumulation_steps 2"
    command = f"-m accelerate.commands.launch {launch} --main_process_ip 127.0.0.1 examples/minillm.py {flags} {sizes}"
    done = subprocess.run(
        [sys.executable, *command.split()], cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-6000:]
    state = json.loads((root / "launched" / "checkpoint-2" / "umbel_state.json").read_text())
    assert state["shape"]["engine"] == "DeepSpeed ZeRO-3 on 2 processes"
    assert load_saved(root, "launched").num_parameters() == tiny_model("llama-tied").num_parameters()
