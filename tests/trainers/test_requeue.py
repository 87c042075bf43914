"""Resuming a job that a scheduler starts again, and starting a new run from a checkpoint."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from tests.support.distillation import make_distillation, make_distiller
from tests.support.dpo import make_dpo
from tests.support.feedback import make_kto
from tests.support.models import flat, relative_error, tiny_tokenizer
from tests.support.rloo import make_rloo
from tests.support.sft import make_sft
from tests.support.training import make_trainer, update
from umbel import SFTConfig, SFTTrainer
from umbel.report.record import read_record

REUSED = {"generation_batch_size": 16, "num_iterations": 2}
TRAINERS = {
    "grpo": (make_trainer, {}),
    "grpo-within-a-rollout": (make_trainer, REUSED),
    "rloo": (make_rloo, {}),
    "minillm": (make_distiller, {}),
    "distillation": (make_distillation, {}),
    "sft": (make_sft, {}),
    "sft-packed": (make_sft, {"packing": True, "max_length": 40}),
    "dpo": (make_dpo, {}),
    "kto": (make_kto, {}),
}


def split(size, steps, **options):
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": steps} | options


@pytest.mark.parametrize("name", TRAINERS)
def test_a_resume_with_half_the_batch_size_and_twice_the_accumulation_ends_on_the_same_weights(name, tmp_path):
    make, options = TRAINERS[name]
    options = options | {"max_steps": 6, "output_dir": tmp_path}
    (unbroken := make(**split(8, 1, **options, save_strategy="steps", save_steps=3))).train()
    (resumed := make(**split(4, 2, **options))).train(tmp_path / "checkpoint-3")
    assert resumed.state.global_step == 6 and resumed.state.epoch == pytest.approx(unbroken.state.epoch)
    assert relative_error(update(resumed.model, unbroken.start), update(unbroken.model, unbroken.start)) < 1e-5


@pytest.mark.parametrize("options", [split(4, 1), split(4, 2, dataloader_drop_last=True)], ids=["product", "dropped"])
def test_a_split_that_would_change_the_steps_is_refused(options, tmp_path):
    make_sft(**split(8, 1, output_dir=tmp_path, save_strategy="steps", max_steps=1)).train()
    with pytest.raises(ValueError, match="batch size × processes = 8"):
        make_sft(**options, output_dir=tmp_path, max_steps=2).train(True)


def test_auto_starts_a_new_run_and_then_resumes_it(tmp_path):
    def run(steps, folder):
        trainer = make_sft(output_dir=tmp_path / folder, save_strategy="steps", max_steps=steps)
        planned, plan = [], trainer.plan_step
        trainer.plan_step = lambda data: planned.append(data) or plan(data)
        trainer.train("auto")
        return len(planned), flat(trainer.model.parameters())

    (first, _), (second, resumed), (third, _), (whole, unbroken) = run(2, "a"), run(3, "a"), run(3, "a"), run(3, "b")
    assert (first, second, third, whole) == (2, 1, 0, 3) and torch.equal(resumed, unbroken)


def test_a_new_run_inherits_a_checkpoints_weights_and_optimizer_and_records_its_parent(tmp_path):
    adam = {"optim": "adamw_torch", "learning_rate": 1e-3, "lr_scheduler_type": "constant", "save_strategy": "steps"}
    (parent := make_sft(**adam, output_dir=tmp_path / "a", max_steps=2)).train()
    checkpoint, rows = tmp_path / "a/checkpoint-2", [{"text": "another text"}]

    def child(model=checkpoint, **options):
        options = adam | {"learning_rate": 0.01, "max_steps": 1, "bf16": False, "max_grad_norm": 0} | options
        args = SFTConfig(tmp_path / "b", inherit_optimizer_state=True, report_to="none", **options)
        (trainer := SFTTrainer(model, args, train_dataset=rows, processing_class=tiny_tokenizer())).train()
        return trainer

    trainer, ids = child(), torch.tensor([[*tiny_tokenizer().encode(rows[0]["text"]), tiny_tokenizer().eos_token_id]])
    parent.model(ids, labels=ids).loss.backward()
    for group in parent.optimizer.param_groups:
        group["lr"] = 0.01
    parent.optimizer.step()
    assert relative_error(flat(trainer.model.parameters()), flat(parent.model.parameters())) < 1e-5
    stored = {"id": read_record(checkpoint)["id"], "step": 2, "path": str(checkpoint)}
    assert read_record(tmp_path / "b/checkpoint-1")["parent"] == json.loads(json.dumps(stored))
    with pytest.raises(ValueError, match="of another kind"):
        child(optim="sgd")
    with pytest.raises(ValueError, match="needs a model that is a checkpoint folder"):
        child(parent.model)


@pytest.mark.parametrize("is_out_of_time", [True, False])
def test_the_slurm_example_waits_for_the_save_and_requeues_only_an_unfinished_job(tmp_path, is_out_of_time):
    programs = {"scontrol": 'echo "$@" >> log'}
    programs["umbel"] = """trap 'sleep 0.2; echo saved >> log; exit 143' TERM; echo "$@" >> log\n"""
    programs["umbel"] += "kill -USR1 $PPID; for _ in $(seq 100); do sleep 0.1; done" * is_out_of_time
    for name, code in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\nsleep 0.3\n{code}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    script = Path(__file__).parents[2] / "examples/slurm.sbatch"
    subprocess.run(["bash", script, "grpo"], cwd=tmp_path, env=environment, check=True)
    expected = ["grpo --resume_from_checkpoint auto", *["saved", "requeue 7"] * is_out_of_time]
    assert (tmp_path / "log").read_text().splitlines() == expected


@pytest.mark.parametrize(("given", "count"), [("raise", 0), ("skip", 1)])
def test_a_resume_reports_a_changed_reward_failure_but_not_its_default(given, count, tmp_path, recwarn):
    make_trainer(output_dir=tmp_path, save_strategy="steps", max_steps=1).train()
    make_trainer(output_dir=tmp_path, max_steps=2, reward_failure=given).train(True)
    assert sum("`reward_failure` was 'raise'" in str(each.message) for each in recwarn) == count
