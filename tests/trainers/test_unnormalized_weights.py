"""The unnormalized estimator of importance-weighted advantages. test_update.py has further runs of it."""

import pytest
import torch

from tests.support.cases import UNNORMALIZED, run_case
from tests.support.training import assert_matches_oracle, logged, make_config, make_trainer, train
from umbel import GRPOTrainer, RLOOConfig
from umbel.losses import group_advantages
from umbel.losses.importance import unnormalized_weighted_advantages

STALE = UNNORMALIZED | {"steps_per_generation": 2}


def test_by_hand():
    rewards = torch.tensor([[1.0, 1, 1, torch.nan], [3, *[torch.nan] * 3]])
    log_weights = torch.tensor([[8.0, 0.01, 0.39, 50]] * 2).log()  # The weighted rewards are 2, 0.01 and 0.39.
    unscaled, scaled = (unnormalized_weighted_advantages(rewards, log_weights, scale=each) for each in (False, True))
    torch.testing.assert_close(unscaled.advantages, torch.tensor([[0.2, 0.2, 0.2, 0], [0, 0, 0, 0]]))
    torch.testing.assert_close(scaled.advantages, unscaled.advantages / (1.1161**0.5 + 1e-4))
    assert scaled.clamped.tolist() == [[True, False, False, False]] * 2
    assert scaled.effective_share.tolist() == pytest.approx([2.4**2 / 4.1522 / 4, 1 / 4])


def test_weights_of_1_give_the_plain_advantages():
    rewards = torch.randn(20, 7, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    rewards[0], rewards[rewards > 1] = 0.1, torch.nan
    advantages = unnormalized_weighted_advantages(rewards, torch.zeros(20, 7)).advantages
    torch.testing.assert_close(advantages, group_advantages(rewards))
    assert not advantages[0].any()


@pytest.mark.parametrize("budget", [1, pytest.param(25, marks=pytest.mark.exhaustive)])
def test_any_micro_batch_size_gives_the_oracles_update(budget):
    assert_matches_oracle(run_case("unnormalized", max_tokens_per_microbatch=budget))


def test_equal_rewards_train_only_when_they_are_stale_and_not_0():
    def reward(number, **_):
        """The first step has a group with varied rewards and an equal one. The second has two equal ones."""
        return [[place, 1.0, 1.0, 0.0][row] for place, row in enumerate(number)]

    trainer = train(rewards=reward, max_steps=2, **STALE)
    assert logged(trainer, "samples/kept_ratio") == [0.5, 0.5] and logged(trainer, "grad_norm")[1] > 0.01
    assert_matches_oracle(trainer)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale_rewards": "batch"}, "'group' or 'none'"),
        ({"multi_objective_aggregation": "normalize_then_sum"}, "summed rewards"),
        ({"importance_weight_clip": 3.0}, "`importance_weight_clip_max`"),
        ({"config": RLOOConfig}, "RLOO's baseline"),
    ],
)
def test_senseless_combinations_are_refused(options, message):
    with pytest.raises(NotImplementedError, match=message):
        make_config(**STALE | options)


def test_scaling_by_a_spread_that_can_vanish_draws_a_warning():
    rewards, far_behind = torch.tensor([[1.0, 0, 1, 0]]), torch.full((1, 4), -20.0)
    assert unnormalized_weighted_advantages(rewards, far_behind).advantages.max() == pytest.approx(1e4, rel=1e-3)
    with pytest.warns(UserWarning, match="10,000 times"):
        make_config(**STALE)


def test_it_does_not_discard_advantages_of_your_own():
    class Own(GRPOTrainer):
        def compute_advantages(self, groups):
            return [group.rewards for group in groups]

    with pytest.raises(ValueError, match="your `compute_advantages`"):
        make_trainer(Own, **STALE)
