"""Kills, signals, a full disk and gradients that are not finite."""

import errno
import math
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from peft import LoraConfig

from tests.support.models import flat, tiny_model
from tests.support.training import ROWS, logged, make_trainer, spread_reward, train
from umbel import GRPOTrainer
from umbel.trainers.checkpoints.folder import RunFolder

ROOT = Path(__file__).parents[2]
SAVING = {"max_steps": 4, "optim": "adamw_torch", "learning_rate": 1e-3}


def weights(trainer):
    return flat(trainer.model.parameters())


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_runs_that_get_signal_after_signal_end_on_the_same_weights_and_log(tmp_path):
    environment = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "tests.support.victim", str(tmp_path)]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-4000:]
    assert int(done.stdout.splitlines()[-1]) >= 8


KEEPING_THE_BEST = {
    "eval_strategy": "steps",
    "eval_steps": 1,
    "save_strategy": "best",
    "metric_for_best_model": "reward",
}


@pytest.mark.parametrize("options", [{}, KEEPING_THE_BEST | {"load_best_model_at_end": True, "save_total_limit": 1}])
def test_sigterm_ends_the_step_saves_and_exits(tmp_path, options):
    def interrupted(completion_ids, trainer_state, number, **_):
        if trainer_state.global_step == 1 and 2 in number:
            signal.raise_signal(signal.SIGTERM)
        return spread_reward(completion_ids)

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        train(
            rewards=interrupted,
            output_dir=tmp_path,
            enable_jit_checkpoint=True,
            extra={"eval_dataset": ROWS[:1]},
            **SAVING | options,
        )
    assert (RunFolder(tmp_path).last_whole_checkpoint().name, signal.getsignal(signal.SIGTERM)) == (
        "checkpoint-2",
        handler,
    )

    resumed = make_trainer(output_dir=tmp_path, **SAVING)
    resumed.train(resume_from_checkpoint=True)
    assert torch.equal(weights(resumed), weights(train(**SAVING)))


@pytest.mark.parametrize("file", ["optimizer.pt", "rng_state.pth"])
def test_a_full_disk_does_not_cost_the_checkpoint_before(tmp_path, monkeypatch, file):
    options, save = (
        SAVING | {"output_dir": tmp_path, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1},
        torch.save,
    )

    def fill_up(value, path):
        if str(path).endswith(f"checkpoint-3/{file}"):
            Path(path).write_bytes(b"PK")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(value, path)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="the disk is full"):
        patch.setattr(torch, "save", fill_up)
        train(**options)
    with pytest.raises(ValueError, match="cannot be resumed"):
        make_trainer(**options).train(tmp_path / "checkpoint-3")
    resumed = make_trainer(**options)
    resumed.train(resume_from_checkpoint=True)
    assert len(resumed.rollouts) == 2
    assert torch.equal(weights(resumed), weights(train(**SAVING)))


def test_the_last_step_of_an_epoch_is_saved_once(tmp_path, monkeypatch):
    saves, save = [], torch.save
    monkeypatch.setattr(torch, "save", lambda value, path: (saves.append(Path(path).name), save(value, path)))
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True, "max_steps": 2}
    trainer = train(rows=ROWS[:4], extra={"eval_dataset": ROWS[:1]}, output_dir=tmp_path, **options)
    assert (saves.count("optimizer.pt"), trainer.state.best_model_checkpoint) == (1, str(tmp_path / "checkpoint-2"))


def poisoned(steps, poison):
    class Poisoned(GRPOTrainer):
        def token_loss(self, batch):
            return (
                poison(super().token_loss(batch), batch)
                if self.state.global_step in steps
                else super().token_loss(batch)
            )

    return Poisoned


@pytest.mark.parametrize("max_grad_norm", [0.0, 1.0])
@pytest.mark.parametrize("loss_is_finite", [False, True])
def test_a_gradient_that_is_not_finite_changes_nothing_and_is_logged(loss_is_finite, max_grad_norm):
    def poison(loss, batch):
        return loss + (batch.logprobs - batch.logprobs.detach()).sqrt() if loss_is_finite else loss * math.nan

    options = SAVING | {"max_grad_norm": max_grad_norm, "weight_decay": 0.1}
    trainer = train(poisoned({1}, poison), **options | {"max_steps": 2, "logging_steps": 2})
    assert torch.equal(weights(trainer), weights(train(**options | {"max_steps": 1})))
    assert (logged(trainer, "skipped_steps"), math.isfinite(logged(trainer, "loss")[0])) == ([1], loss_is_finite)


def test_ten_such_steps_running_stop_the_run():
    trainer = make_trainer(poisoned(range(99), lambda loss, _: loss * math.inf), max_steps=20)
    with pytest.raises(FloatingPointError, match="10 steps in a row"):
        trainer.train()
    assert torch.equal(weights(trainer), flat(trainer.start.parameters()))


def test_an_adapter_resumes_against_the_reference_that_it_began_with(tmp_path):
    def make(**more):
        extra = {"peft_config": LoraConfig(target_modules="all-linear", r=4, init_lora_weights=False)}
        return make_trainer(model=tiny_model("llama-tied"), extra=extra, beta=0.5, output_dir=tmp_path, **SAVING | more)

    unbroken, resumed = make(save_strategy="steps", save_steps=2), make()
    unbroken.train()
    resumed.train(tmp_path / "checkpoint-2")
    assert torch.equal(weights(resumed), weights(unbroken))


def test_the_shipped_accelerate_configs_name_their_engines():
    configs = {path.stem: load_config_from_file(str(path)) for path in (ROOT / "examples" / "accelerate").iterdir()}
    found = {
        name: (each.distributed_type.value, (each.deepspeed_config or {}).get("zero_stage"), each.num_machines)
        for name, each in configs.items()
    }
    zero = {f"zero{stage}": ("DEEPSPEED", stage, 1) for stage in (1, 2, 3)}
    assert found == zero | {"ddp": ("MULTI_GPU", None, 1), "fsdp2": ("FSDP", None, 1), "multi_node": ("FSDP", None, 2)}
