"""What a script sets on a built trainer takes effect, or raises. test_fields.py walks the config's own fields."""

import pytest
import torch
from transformers import TrainerCallback

from tests.support.feedback import FEEDBACK, make_kto
from tests.support.models import flat, tiny_model, tiny_tokenizer
from tests.support.training import logged, make_trainer, sparse_reward, spread_reward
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
