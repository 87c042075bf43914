"""A resume is the run that it seems, or says how it differs. No run costs another its checkpoints."""

import os
import signal
import subprocess
import sys
import time
import warnings

import pytest
import torch
from peft import LoraConfig

from tests.support.distillation import make_distiller, tiny_teacher
from tests.support.models import flat, tiny_model
from tests.support.training import ROWS, make_trainer, spread_reward, train
from umbel import RewardError
from umbel.report import read_metrics


@pytest.fixture
def saving(tmp_path):
    return {"output_dir": tmp_path, "save_strategy": "steps", "save_steps": 1, "max_steps": 3}


def weights(trainer):
    return flat(trainer.model.parameters())


def failing_at(step, error=RuntimeError):
    def spread_reward_(completion_ids, trainer_state, **_):
        if trainer_state.global_step == step:
            raise error
        return spread_reward(completion_ids)

    return spread_reward_


def checkpoints(folder):
    return {path.read_bytes() for path in folder.rglob("model.safetensors")}


def test_a_new_run_in_a_used_folder_resumes_its_own_and_keeps_the_old(saving, tmp_path):
    train(**saving | {"max_steps": 5})
    old, options = checkpoints(tmp_path), saving | {"max_steps": 4, "save_total_limit": 1}
    with pytest.warns(UserWarning, match="checkpoints of an earlier run"), pytest.raises(RewardError):
        train(model=tiny_model(seed=1), rewards=failing_at(2), **options)
    (resumed := make_trainer(model=tiny_model(seed=1), **options)).train(True)

    assert torch.equal(weights(resumed), weights(train(model=tiny_model(seed=1), max_steps=4)))
    assert [line["step"] for line in read_metrics(tmp_path) if "loss" in line["metrics"]] == [1, 2, 3, 4]
    assert len(old) == 5 and len(checkpoints(tmp_path) - old) == 1 and old <= checkpoints(tmp_path)


def test_a_new_run_without_a_checkpoint_does_not_take_the_old_runs(saving):
    train(**saving)
    with pytest.warns(UserWarning, match="earlier run"), pytest.raises(RewardError):
        train(rewards=failing_at(0), **saving)
    with pytest.raises(ValueError, match=r"Those of an earlier run are .*checkpoint-3"):
        make_trainer(**saving).train(True)


def test_going_back_to_an_earlier_checkpoint_leaves_the_later_ones_behind(saving, tmp_path):
    train(**saving | {"max_steps": 4})
    with pytest.raises(RewardError):
        make_trainer(rewards=failing_at(2), **saving).train(tmp_path / "checkpoint-1")
    (resumed := make_trainer(**saving)).train(True)
    assert len(resumed.rollouts) == 1


def test_a_finished_run_takes_no_step(saving):
    finished, again = train(**saving), make_trainer(**saving)
    again.train(True)
    assert (again.state.global_step, again.rollouts) == (3, []) and torch.equal(weights(again), weights(finished))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"rows": ROWS[::-1]}, "`train_dataset`"),
        ({"seed": 7}, "`seed` was 42, and now it is 7"),
        ({"teacher": lambda: tiny_teacher("qwen3")}, "the teacher"),
        ({"learning_rate": 0.5}, "`learning_rate`.*The new one applies"),
        ({"epsilon": 0.1}, "`epsilon`"),
    ],
)
def test_a_resume_names_what_differs(saving, tmp_path, change, named):
    options = saving | {"max_steps": 1, "beta": 0.1}
    make_distiller(**options).train()
    with warnings.catch_warnings(action="error", category=UserWarning):
        make_distiller(**options | {"max_tokens_per_microbatch": 30}).train(True)
    with pytest.warns(UserWarning, match=named):
        make_distiller(**options | {name: each() if callable(each) else each for name, each in change.items()}).train(
            True
        )


def test_another_adapter_or_other_rewards(saving):
    def lora(**options):
        return saving | {"max_steps": 1, "extra": {"peft_config": LoraConfig(**options)}}

    train(**lora())
    with pytest.warns(UserWarning, match="`lora_alpha` was 8, and now it is 64"):
        make_trainer(**lora(lora_alpha=64)).train(True)
    with pytest.warns(UserWarning, match="the list of rewards"):
        make_trainer(rewards=failing_at(9), **lora()).train(True)
    with pytest.raises(ValueError, match="Build it from the same model and `peft_config`"):
        make_trainer(**lora(target_modules=["k_proj"])).train(True)


def test_another_optimizer_is_refused(saving):
    train(**saving)
    with pytest.raises(ValueError, match="optimizer 'sgd', not 'adamw_torch'"):
        make_trainer(optim="adamw_torch", **saving).train(True)


def test_a_second_run_in_the_folder_is_refused(tmp_path):
    def starts_another(completion_ids, **_):
        code = (
            f"from umbel.trainers.checkpoints.folder import RunFolder\nwith RunFolder({str(tmp_path)!r}).locked(): pass"
        )
        errors.append(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr)
        return spread_reward(completion_ids)

    errors = []
    train(rewards=starts_another, output_dir=tmp_path)
    assert "Another run is training in" in errors[0]
    assert train(output_dir=tmp_path).state.global_step == 1


@pytest.mark.parametrize("shape", [{}, {"steps_per_generation": 3, "gradient_accumulation_steps": 2}])
def test_a_run_that_must_stop_saves_first(tmp_path, shape):
    options = {"output_dir": tmp_path, "max_steps": 3, "shuffle_dataset": True, **shape}
    with pytest.raises(RewardError) as caught:
        train(rewards=failing_at(1), **options)
    assert "Step 1 is saved" in "".join(caught.value.__notes__)
    (resumed := make_trainer(**options)).train(True)
    assert torch.equal(weights(resumed), weights(train(max_steps=3, shuffle_dataset=True, **shape)))


def test_so_does_one_whose_evaluation_fails(tmp_path):
    with pytest.raises(RewardError):
        train(rewards=failing_at(1), extra={"eval_dataset": ROWS[:1]}, eval_strategy="steps", output_dir=tmp_path)
    assert (tmp_path / "checkpoint-1" / "umbel_manifest.json").exists()


@pytest.fixture
def ctrl_c():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c_saves_evaluates_and_can_be_caught(tmp_path, ctrl_c):
    def interrupted(completion_ids, **_):
        if len(completion_ids) == 8:
            ctrl_c()
        return spread_reward(completion_ids)

    options = {"extra": {"eval_dataset": ROWS[:1]}, "eval_strategy": "steps", "output_dir": tmp_path, "max_steps": 3}
    with pytest.raises(KeyboardInterrupt) as caught:
        train(rewards=interrupted, **options)
    assert isinstance(caught.value, SystemExit) and caught.value.code == 130
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]
    assert [line["step"] for line in read_metrics(tmp_path) if "eval_loss" in line["metrics"]] == [1]


def test_a_second_signal_ends_a_hang(tmp_path, ctrl_c, capfd):
    def hangs(**_):
        for _ in range(100):
            ctrl_c()
            time.sleep(0.2)

    with pytest.raises(KeyboardInterrupt):
        train(rewards=hangs, output_dir=tmp_path)
    assert "Send it again to stop at once" in capfd.readouterr().err
