"""What a script sets on a built trainer takes effect, or raises. test_fields.py walks the config's own fields."""

import pytest
import torch
from transformers import TrainerCallback

from tests.support.feedback import FEEDBACK, make_kto
from tests.support.models import flat, tiny_model, tiny_tokenizer
from tests.support.training import ROWS, logged, make_trainer, sparse_reward, spread_reward, train
from umbel import GRPOTrainer

REUSED = {"num_iterations": 2, "max_steps": 2, "beta": 0.01, "rewards": [spread_reward, sparse_reward]}


def trained(change=None, at_step=0, make=make_trainer, **options):
    class Change(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if change and state.global_step == at_step:
                change(trainer)

    trainer = make(**options)
    trainer.add_callback(Change)
    trainer.train()
    return trainer


def same(first, second):
    return torch.equal(flat(first.model.parameters()), flat(second.model.parameters()))


@pytest.mark.parametrize(
    ("attribute", "value", "option"),
    [
        ("beta", 2.0, {"beta": 2.0}),
        ("beta", torch.tensor(2.0), {"beta": 2.0}),
        ("epsilon_low", 0.001, {"epsilon": 0.001}),
        ("epsilon_high", 0.001, {"epsilon_high": 0.001}),
        ("temperature", 0.5, {"temperature": 0.5}),
        ("scale_rewards", False, {"scale_rewards": "none"}),
        ("reward_weights", torch.tensor([1.0, -2.0]), {"reward_weights": [1.0, -2.0]}),
    ],
)
def test_trls_attributes(attribute, value, option):
    changed = trained(lambda trainer: setattr(trainer, attribute, value), **REUSED)
    assert same(changed, trained(**REUSED | option)) and not same(changed, trained(**REUSED))


@pytest.mark.parametrize("owner", [lambda trainer: trainer, lambda trainer: trainer.args])
def test_a_weight_that_is_edited_in_place(owner):
    def change(trainer):
        owner(trainer).reward_weights[1] = 3.0

    assert same(trained(change, reward_weights=[1.0, 1.0], **REUSED), trained(reward_weights=[1.0, 3.0], **REUSED))


def test_a_schedule_acts_from_its_step_on():
    trainer = trained(lambda trainer: setattr(trainer, "max_completion_length", 2), at_step=1, max_steps=2)
    assert logged(trainer, "completions/max_length") == [8, 2]
    trainer = trained(lambda trainer: setattr(trainer.args, "logging_steps", 2), at_step=1, max_steps=4)
    assert [log["step"] for log in trainer.state.log_history if "loss" in log] == [1, 2, 4]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: setattr(t, "beta", 0.1), "Build it with `beta` above 0"),
        (lambda t: setattr(t, "temperature", -1), "`temperature` is -1"),
        (lambda t: setattr(t, "num_generations", 2), "before you call `train`"),
        (lambda t: setattr(t.args, "learning_rate", 1.0), "Use a scheduler"),
        (lambda t: setattr(t.args, "max_steps", 9), "before you call `train`"),
        (lambda t: setattr(t, "reward_weights", [1, 2]), "has 2 entries"),
        (lambda t: setattr(t, "reward_funcs", [sparse_reward]), "keeps its reward functions"),
        (lambda t: t.reward_funcs.append(sparse_reward), "append"),
        (lambda t: setattr(t, "train_dataset", []), "replaced during training"),
        (lambda t: setattr(t, "processing_class", tiny_tokenizer()), "Build a new trainer"),
        (lambda t: setattr(t, "sync_ref_model", True), "Build a new trainer"),
        (lambda t: setattr(t, "ref_model", tiny_model()), "ref_model"),
    ],
)
def test_what_cannot_take_effect_raises(change, message):
    with pytest.raises((AttributeError, ValueError), match=message):
        trained(change)


def test_a_data_set_that_is_set_before_training():
    trainer = make_kto()
    trainer.train_dataset = FEEDBACK[5:]
    trainer.train()
    assert same(trainer, trained(make=make_kto, rows=FEEDBACK[5:]))


def test_a_subclass_keeps_its_own_attribute_of_the_same_name():
    class Own(GRPOTrainer):
        beta = 0.5

    trainer = make_trainer(Own)
    trainer.beta = 0.7
    assert (trainer.beta, trainer.args.beta) == (0.7, 0)


def test_policy_loss_is_the_loss_without_the_entropy_bonus():
    with_bonus, plain = trained(entropy_coef=0.5, max_tokens_per_microbatch=20), trained()
    assert logged(with_bonus, "policy_loss") == pytest.approx(logged(plain, "loss"), abs=1e-4)
    assert logged(with_bonus, "loss")[0] < logged(plain, "loss")[0] - 0.5


def test_sequence_level_ratios_under_a_sum_over_tokens_draw_a_warning(recwarn):
    make_trainer(importance_sampling_level="sequence", loss_type="grpo")
    assert not [each for each in recwarn if "GSPO" in str(each.message)]
    with pytest.warns(UserWarning, match="For GSPO as published"):
        make_trainer(importance_sampling_level="sequence", loss_type="dapo")


def test_so_does_one_that_sets_it_as_it_is_built():
    class Own(GRPOTrainer):
        def __init__(self, *args, **keywords):
            super().__init__(*args, **keywords)
            self.temperature = 0.05

    with pytest.warns(UserWarning, match="set `self.args.temperature`"):
        trainer = make_trainer(Own)
    assert (trainer.temperature, trainer.args.temperature) == (0.05, 1)


@pytest.mark.parametrize(
    "change", [lambda t: setattr(t, "temperature", t.temperature / 2), lambda t: t.reward_weights[1:].mul_(3)]
)
def test_a_resume_goes_on_with_what_a_schedule_had_set(change, tmp_path):
    options = REUSED | {"max_steps": 3, "output_dir": tmp_path, "save_strategy": "steps", "save_steps": 2}
    unbroken = trained(change, at_step=1, **options)
    (resumed := make_trainer(**options)).train(tmp_path / "checkpoint-2")
    assert same(resumed, unbroken)


def test_the_best_model_may_be_asked_for_later_and_is_never_another_runs(tmp_path):
    train(model=tiny_model(seed=1), output_dir=tmp_path, save_strategy="steps", save_steps=1)
    scores = iter([9, 1, 1, 1, 1, 1, 9, 5])
    extra = {"eval_dataset": ROWS[:1], "compute_metrics": lambda _: {"m": next(scores)}}
    options = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "max_steps": 4}
    for folder, every, best in [(tmp_path, 2, None), (tmp_path / "new", 1, str(tmp_path / "new" / "checkpoint-3"))]:
        trainer = make_trainer(extra=extra, output_dir=folder, save_steps=every, **options)
        trainer.args.load_best_model_at_end, trainer.args.metric_for_best_model = True, "m"
        trainer.train()
        assert trainer.state.best_model_checkpoint == best
