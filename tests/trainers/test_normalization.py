"""Losses small enough to work out by hand."""

import math

import pytest
import torch

from tests.support.models import EOS, relative_error
from tests.support.training import logged, scripted, train, update, with_token_losses


def test_short_and_long_completions_in_one_batch_or_two():
    kind = with_token_losses({1: 4.0, 3: 0.0}, [EOS], [9, 9, EOS])
    one = train(kind, num_generations=2, per_device_train_batch_size=2)
    two = train(kind, num_generations=2, per_device_train_batch_size=1, gradient_accumulation_steps=2)

    assert logged(one, "loss") == logged(two, "loss") == [1.0]
    assert relative_error(update(two.model, two.start), update(one.model, one.start)) < 1e-5


@pytest.mark.parametrize(("steps_per_generation", "accumulation"), [(4, 2), (2, 2), (2, 4)])
def test_rollout_size_does_not_scale_the_loss(steps_per_generation, accumulation):
    trainer = train(
        with_token_losses({1: 1.0, 3: 1.0}, [EOS], [9, 9, EOS], [9, 8, EOS]),
        per_device_train_batch_size=2,
        steps_per_generation=steps_per_generation,
        gradient_accumulation_steps=accumulation,
        max_steps=3,
    )
    assert logged(trainer, "loss") == pytest.approx([1, 1, 1])


def test_a_short_last_step_of_an_epoch_is_a_mean_too():
    kind = with_token_losses({1: 1.0, 3: 1.0}, [EOS], [9, 9, EOS])
    options = {"steps_per_generation": 1, "gradient_accumulation_steps": 4, "num_train_epochs": 2, "max_steps": -1}
    trainer = train(kind, **options)  # 6 rollouts an epoch, in steps of 4 and 2
    assert logged(trainer, "loss") == pytest.approx([1] * 4)
    assert len(trainer.rollouts) == 12


def test_masked_truncated_tokens_leave_the_denominator():
    kind = with_token_losses({2: 3.0, 6: 100.0}, [9, EOS], ([9] * 6, False))
    trainer = train(kind, num_generations=2, per_device_train_batch_size=2, mask_truncated_completions=True)
    assert logged(trainer, "loss") == [3.0]


def test_a_step_with_every_token_masked():
    trainer = train(scripted(([9, 9], False), ([8], False)), mask_truncated_completions=True, beta=0.1)

    assert logged(trainer, "loss") == logged(trainer, "grad_norm") == [0]
    assert not update(trainer.model, trainer.start).any()
    assert all(map(math.isfinite, trainer.state.log_history[0].values()))


def test_a_log_ratio_of_200_in_a_masked_place():
    def run(masked_value):
        class Poisoned(scripted([9, 10, EOS], [11, 12, EOS], [13, 12, EOS])):
            def select_samples(self, groups):
                for sample in (sample for group in groups for sample in group.samples):
                    sample.loss_mask = (True, False, True)
                    sample.old_logprobs = torch.tensor([-3, -masked_value, -3.0])
                    sample.ref_logprobs = torch.tensor([-3, masked_value, -3.0])
                return super().select_samples(groups)

        return train(Poisoned, beta=0.1, num_iterations=2, max_steps=2)

    poisoned, clean = run(200.0), run(0.0)
    assert torch.equal(update(poisoned.model, poisoned.start), update(clean.model, clean.start))
    assert logged(poisoned, "kl") == logged(clean, "kl")
