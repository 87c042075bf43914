"""An override of a method of TRL's trainers, or of Trainer, is either called or refused with the hook to use."""

import inspect
import re
from functools import cache
from tempfile import TemporaryDirectory

import pytest
import torch
from datasets import Dataset
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import umbel
from tests.support import dpo, feedback, sft
from tests.support.distillation import tiny_teacher
from tests.support.models import flat, relative_error, tiny_model, tiny_tokenizer
from tests.support.training import ROWS, make_config, spread_reward
from tests.support.trl_names import METHODS

TRAINER_METHODS = [name for name, _ in inspect.getmembers(Trainer, inspect.isfunction) if not name.startswith("__")]
GIVEN_ROWS = {"SFT": sft.PAIRS, "DPO": dpo.PAIRS, "KTO": feedback.FEEDBACK}
WHOLE_RUN = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1, "eval_strategy": "steps", "eval_steps": 1}
WHOLE_RUN |= {"load_best_model_at_end": True, "max_grad_norm": 1.0, "include_num_input_tokens_seen": "all"}
LOSS_HOOK = dict.fromkeys(METHODS, "`token_loss`") | dict.fromkeys(["DPO", "KTO"], "`plan_step`")


def subclass(name, **methods):
    return type("Mine", (getattr(umbel, f"{name}Trainer"),), methods)


def build(name, kind, **options):
    rows, inputs = GIVEN_ROWS.get(name, ROWS), {"processing_class": tiny_tokenizer()}
    if name in ("Distillation", "MiniLLM"):
        inputs["teacher_model"] = tiny_teacher()
    elif name not in GIVEN_ROWS:
        inputs["reward_funcs"] = spread_reward
    options |= {"use_vllm": False} if name == "AsyncGRPO" else {}
    config = make_config(getattr(umbel, f"{name}Config"), **options)
    return kind(tiny_model(), args=config, train_dataset=rows, eval_dataset=rows[:2], **inputs)


def is_refused(name, method):
    try:
        subclass(name, **{method: lambda self: None})
    except TypeError as error:
        assert re.search(f"`{method}`.*(Override|Pass|Transform|Remove) ", str(error))
        return True
    return False


def called_in_a_run(base, methods, make):
    """Which of these overrides are called in training, evaluating, predicting, saving or resuming."""
    called = set()

    def override(method):
        def record(*arguments, **keywords):
            called.add(method)
            return getattr(base, method)(*arguments, **keywords)

        return staticmethod(record) if isinstance(inspect.getattr_static(base, method), staticmethod) else record

    kind = type("Mine", (base,), {method: override(method) for method in methods})
    with TemporaryDirectory() as folder:
        trainer = make(kind, output_dir=folder, **WHOLE_RUN)
        trainer.train()
        trainer.predict(trainer.eval_dataset)
        trainer.save_model()
        make(kind, output_dir=folder, **WHOLE_RUN).train(f"{folder}/checkpoint-1")
    return called


@cache
def called_by_trainer():
    def make(kind, **options):
        rows = Dataset.from_list([{"input_ids": [3, 4, 5], "labels": [3, 4, 5]}] * 16)
        config = TrainingArguments(use_cpu=True, disable_tqdm=True, logging_steps=1, **options)
        return kind(tiny_model(), config, train_dataset=rows, eval_dataset=rows)

    return called_in_a_run(Trainer, TRAINER_METHODS, make)


@pytest.mark.parametrize("name", METHODS)
def test_every_method_is_called_or_refused(name):
    accepted = {method for method in {*METHODS[name], *TRAINER_METHODS} if not is_refused(name, method)}
    assert accepted <= set(TRAINER_METHODS), "only TRL calls these"

    base = getattr(umbel, f"{name}Trainer")
    called = called_in_a_run(base, accepted, lambda kind, **options: build(name, kind, **options))
    assert "prediction_step" in called_by_trainer() and "compute_loss" in called
    assert (accepted & called_by_trainer()) - called == set()


@pytest.mark.parametrize(
    ("name", "method", "hook"),
    [
        ("GRPO", "_generate_and_score_completions", "compute_advantages"),
        ("GRPO", "_tool_call_loop", "generate"),
        ("GRPO", "get_off_policy_mask", "token_loss"),
        ("RLOO", "_calculate_rewards", "compute_rewards"),
        ("Distillation", "_compute_loss", "token_loss"),
        ("DPO", "_compute_loss", "plan_step"),
        ("DPO", "compute_ref_log_probs", "reference_totals"),
        ("KTO", "prediction_step", "plan_step"),
        ("SFT", "prediction_step", "token_loss"),
        ("Base", "create_optimizer_and_scheduler", "create_optimizer"),
    ],
)
def test_the_error_names_a_hook_that_the_trainer_has(name, method, hook):
    with pytest.raises(TypeError, match=f"`{method}`.*Override `{hook}`"):
        subclass(name, **{method: lambda self: None})
    assert callable(getattr(subclass(name), hook))


def test_a_mixin_and_an_assignment_are_refused_too(monkeypatch):
    with pytest.raises(TypeError, match="`_compute_loss`"):
        type("Mixed", (umbel.DPOTrainer, type("Mixin", (), {"_compute_loss": print})), {})
    trainer = build("DPO", umbel.DPOTrainer)
    for owner in (umbel.DPOTrainer, trainer):
        for run in (trainer.train, trainer.evaluate):
            with monkeypatch.context() as patch, pytest.raises(TypeError, match="`_compute_loss`"):
                patch.setattr(owner, "_compute_loss", lambda *_: None, raising=False)
                run()


def test_a_name_that_only_another_of_trls_trainers_has_is_free():
    assert not is_refused("SFT", "_compute_loss") and not is_refused("Base", "_generate")


READING_A_BATCH = {
    "item": lambda self, model, inputs, *_, **__: inputs["input_ids"],
    "get": lambda self, model, inputs, *_, **__: inputs.get("advantages"),
    "pop": lambda self, model, inputs, *_, **__: inputs.pop("labels", None),
    "unpack": lambda self, model, inputs, *_, **__: model(**inputs).loss,
    "outputs": lambda self, model, inputs, *_, **__: umbel.BaseTrainer.compute_loss(self, model, inputs, True),
}


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
@pytest.mark.parametrize("method", ["compute_loss", "training_step"])
@pytest.mark.parametrize("way", READING_A_BATCH)
def test_an_override_that_expects_a_padded_batch_is_told_the_hook(name, method, way):
    with pytest.raises(TypeError, match=f"no padded tensors.*Override {LOSS_HOOK[name]}"):
        build(name, subclass(name, **{method: READING_A_BATCH[way]})).train()


def test_an_override_that_scales_the_loss_scales_the_update():
    class Doubled(umbel.SFTTrainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            return 2 * super().compute_loss(model, inputs, return_outputs, num_items_in_batch)

    def update(kind):
        (trainer := build("SFT", kind)).train()
        return flat(trainer.model.parameters()) - flat(tiny_model().parameters())

    assert relative_error(update(Doubled), 2 * update(umbel.SFTTrainer)) < 1e-4


def test_an_evaluation_loader_may_choose_rows_but_not_collate_them():
    def first_row(self, _=None):
        return umbel.SFTTrainer.get_eval_dataloader(self, self.eval_dataset[:1])

    expected = build("SFT", umbel.SFTTrainer).evaluate(sft.PAIRS[:1])["eval_loss"]
    assert build("SFT", subclass("SFT", get_eval_dataloader=first_row)).evaluate()["eval_loss"] == expected
    own = subclass("SFT", get_eval_dataloader=lambda self, _=None: DataLoader([{"input_ids": torch.ones(3)}]))
    with pytest.raises(TypeError, match=r"`get_eval_dataloader`.*Override `evaluate_rows`"):
        build("SFT", own).evaluate()
