"""`model_init`, and Trainer's hyperparameter search."""

import weakref

import optuna
import pytest
import torch
from transformers import TrainerCallback

import umbel
from tests.support.feedback import FEEDBACK
from tests.support.models import flat, tiny_model, tiny_tokenizer
from tests.support.sft import PAIRS
from tests.support.training import ROWS, logged, make_config, spread_reward

PREFERENCES = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " no"} for row in PAIRS]
SAMPLING = {"reward_funcs": spread_reward, "train_dataset": ROWS}
ARGUMENTS = {
    "GRPO": SAMPLING,
    "RLOO": SAMPLING,
    "MiniLLM": {"train_dataset": ROWS, "teacher_model": "teacher"},
    "Distillation": {"train_dataset": ROWS, "teacher_model": "teacher"},
    "KTO": {"train_dataset": FEEDBACK},
    "DPO": {"train_dataset": PREFERENCES},
    "Reward": {"train_dataset": PREFERENCES},
    "SFT": {"train_dataset": PAIRS},
}


def build(name, options=None, **arguments):
    config = make_config(getattr(umbel, f"{name}Config"), **options or {})
    arguments = ARGUMENTS[name] | {"args": config, "processing_class": tiny_tokenizer()} | arguments
    return getattr(umbel, f"{name}Trainer")(**arguments)


def trained_weights(trainer):
    trainer.train()
    return flat(trainer.model.parameters())


@pytest.mark.parametrize("name", ARGUMENTS)
def test_each_run_starts_from_a_new_model_and_frees_the_last(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in (tiny_model(seed=1), tiny_tokenizer()):
        part.save_pretrained("teacher")
    alive = weakref.WeakSet()

    def model_init():
        assert not alive, "The last model must be freed before the next one is loaded."
        alive.add(model := tiny_model())
        return model

    expected, trainer = trained_weights(build(name, model=tiny_model())), build(name, model_init=model_init)
    assert torch.equal(trained_weights(trainer), expected)
    first = weakref.ref(trainer.model)
    assert torch.equal(trained_weights(trainer), expected)
    assert first() is None


def test_each_trial_is_the_run_that_its_options_would_give(tmp_path):
    grid, steps = {"beta": [0.0, 0.5], "per_device_train_batch_size": [4], "seed_of_model": [3]}, []

    class Counting(TrainerCallback):
        def on_step_end(self, *_, **__):
            steps.append(1)

    def model_init(trial):
        return tiny_model(seed=trial.suggest_categorical("seed_of_model", [3]) if trial else 0)

    def space(trial):
        return {name: trial.suggest_categorical(name, grid[name]) for name in list(grid)[:2]}

    options, held_out = {"output_dir": str(tmp_path), "max_steps": 2}, {"eval_dataset": ROWS[:2]}
    trainer = build("GRPO", options, model_init=model_init, **held_out)
    trainer.add_callback(Counting())
    sampler = optuna.samplers.GridSampler(grid)
    best = trainer.hyperparameter_search(space, lambda metrics: metrics["eval_entropy"], 2, "maximize", sampler=sampler)

    alone = {}
    for beta in grid["beta"]:
        plain = build(
            "GRPO", {"max_steps": 2, "beta": beta, "per_device_train_batch_size": 4}, model=tiny_model(seed=3)
        )
        plain.train()
        alone[beta] = plain.evaluate(ROWS[:2])["eval_entropy"]
    assert len(set(alone.values())) == 2 and len(steps) == 4
    assert (best.objective, best.hyperparameters["beta"]) == max((value, beta) for beta, value in alone.items())
    assert sorted(path.parent.name for path in tmp_path.rglob("metrics.jsonl")) == ["run-0", "run-1"]
    for message, misuse in {
        "keeps no model": trainer.save_model,
        "Pass `compute_objective`": lambda: trainer.hyperparameter_search(space),
        "A trial cannot set `bf16`": lambda: trainer.hyperparameter_search(lambda _: {"bf16": True}, len, 1),
    }.items():
        with pytest.raises(ValueError, match=message):
            misuse()
    trainer.train()
    assert len(logged(trainer, "loss")) == 2 and (tmp_path / "metrics.jsonl").exists()


def test_the_lowest_held_out_loss_wins_by_default(tmp_path):
    rates = {"learning_rate": [0.01, 5.0]}
    trainer = build("SFT", {"output_dir": str(tmp_path)}, model_init=lambda: tiny_model(), eval_dataset=PAIRS)
    best = trainer.hyperparameter_search(
        lambda trial: {name: trial.suggest_categorical(name, values) for name, values in rates.items()},
        n_trials=2,
        sampler=optuna.samplers.GridSampler(rates),
    )
    assert best.hyperparameters == {"learning_rate": 0.01} and best.objective < 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "name"}, "Remove one"),
        ({"model_init": None}, "no model to train"),
        ({"model_init": "name"}, "must be a function"),
        ({"ref_model": torch.nn.Identity()}, "loads its own `ref_model`"),
        ({"optimizers": (object(), None)}, "needs a new optimizer"),
    ],
)
def test_what_cannot_start_afresh_is_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build("GRPO", **{"model_init": lambda: tiny_model()} | arguments)
