"""Evaluation by real vLLM, and `umbel eval` on two processes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.support.conformance import engine_model
from tests.support.launch import free_port
from tests.support.models import naive_logits, tiny_tokenizer
from tests.support.training import ROWS, logged, samples_of, train
from umbel.cli import main

ROOT = Path(__file__).parents[2]


@pytest.fixture
def command(tmp_path):
    """The words of an `umbel eval` that compares an adapter with its base, and writes `result.json`."""
    for part in (engine_model(), tiny_tokenizer()):
        part.save_pretrained(tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    get_peft_model(base, LoraConfig(init_lora_weights=False)).save_pretrained(tmp_path / "adapter")
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS[:5])))
    paths = {"model_name_or_path": "adapter", "baseline": "base", "dataset_name": "rows.jsonl", "output": "result.json"}
    flags = "--reward_funcs tests.support.training.spread_reward --max_completion_length 6 --use_cpu --bf16 false"
    return [
        "eval",
        *(f"--{flag}={tmp_path / name}" for flag, name in paths.items()),
        *flags.split(),
        "--log_completions",
    ]


def drawn(folder):
    result = json.loads((folder / "result.json").read_text())
    completions = [[each["completion"] for each in result[role]["completions"]] for role in ("model", "baseline")]
    assert completions[0] != completions[1]
    return completions, result["comparison"]


def test_two_processes_give_the_result_of_one(command, tmp_path):
    command += ["--num_generations", "3", "--per_device_eval_batch_size", "2"]
    main(command)
    alone = drawn(tmp_path)
    (tmp_path / "result.json").unlink()
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()} -m umbel"
    printed = subprocess.check_output([sys.executable, *launch.split(), *command], cwd=ROOT, text=True, timeout=500)
    assert drawn(tmp_path) == alone and printed.count("wins/ties/losses") == 1


def test_vllm_compares_two_models_as_the_engine_does(command, tmp_path):
    main([*command, "--temperature", "0"])
    ours = drawn(tmp_path)
    main([*command, "--temperature", "0", "--use_vllm"])
    assert drawn(tmp_path) == ours


def test_vllm_evaluates_at_its_own_temperature_between_steps():
    options = {"eval_temperature": 0.01, "eval_max_completion_length": 3, "eval_strategy": "steps", "max_steps": 2}
    trainer = train(model=engine_model(), use_vllm=True, extra={"eval_dataset": ROWS[:2]}, **options)
    trainer.close()
    for sample in samples_of(trainer.rollouts[-1]):
        assert (
            tuple(naive_logits(trainer.model, sample.prompt.ids, sample.completion.ids).argmax(-1).tolist())
            == sample.completion.ids
        )
    assert logged(trainer, "eval_completions/max_length") == [3, 3] < logged(trainer, "completions/max_length")
    assert logged(trainer, "eval_sampling/importance_sampling_ratio/mean") == [1, 1]
