import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from umbel import losses

NAN = math.nan
REWARDS = st.floats(-100, 100, width=32)


def test_a_missing_reward_leaves_the_statistics():
    advantages = losses.group_advantages(torch.tensor([[1, NAN, 0, 1], [NAN] * 4, [NAN, 3, NAN, NAN]]), "none")
    torch.testing.assert_close(advantages, torch.tensor([[1 / 3, 0, -2 / 3, 1 / 3], [0] * 4, [0] * 4]))


def test_half_precision_rewards_are_standardised_in_fp32():
    advantages = losses.group_advantages(torch.tensor([[1, 1, 1, 1.0078125]], dtype=torch.bfloat16))
    assert advantages[0].tolist() == pytest.approx([-0.4875] * 3 + [1.4626], abs=1e-4)


def test_total_skips_functions_that_do_not_apply():
    totals = losses.total_rewards(torch.tensor([[1, 2], [NAN, 2], [NAN, NAN]]), torch.tensor([10, 0.5]))
    torch.testing.assert_close(totals, torch.tensor([11, 1, NAN]), equal_nan=True)


@given(REWARDS, st.integers(2, 17), st.sampled_from(["group", "batch", "none"]))
def test_equal_rewards_give_exactly_zero(reward, size, scale):
    rewards = torch.stack([torch.full((size,), reward), torch.arange(float(size))])
    assert not losses.group_advantages(rewards, scale)[0].any()
    assert not losses.normalized_sum_advantages(rewards.unsqueeze(-1), torch.ones(1))[0].any()


def test_weighted_baseline_by_hand():
    plain = losses.group_advantages(torch.tensor([[1.0, 0, 0, 1]]), "none")
    weighted = losses.importance_weighted_advantages(plain, torch.tensor([[2.0, 1, 1, 4]]).log())

    assert weighted.advantages[0].tolist() == pytest.approx([0.25, -0.75, -0.75, 0.25])
    assert weighted.effective_share.item() == pytest.approx(64 / 22 / 4)
    assert not weighted.clamped.any()


def test_weights_are_clamped_and_unscored_completions_carry_none():
    scored = torch.tensor([[True, True, False], [False] * 3])
    weighted = losses.importance_weighted_advantages(
        torch.tensor([[1.0, -1, 0], [0, 0, 0]]), torch.tensor([[300.0, 0, 900], [1, 2, 3]]), scored, clip=3
    )
    torch.testing.assert_close(weighted.advantages, torch.tensor([[0.5, -1.5, 0], [0, 0, 0]]))
    assert weighted.clamped.tolist() == [[True, False, False], [False] * 3]


@given(st.lists(st.tuples(REWARDS, st.floats(-500, 500, width=32)), min_size=2, max_size=9))
def test_weighted_advantages_average_to_zero_under_the_weights(group):
    rewards, log_weights = torch.tensor(group).T
    weighted = losses.importance_weighted_advantages(losses.group_advantages(rewards, "none"), log_weights, clip=None)
    assert (log_weights.softmax(0) * weighted.advantages).sum().item() == pytest.approx(0, abs=1e-3)
    assert 1 / len(group) - 1e-6 <= weighted.effective_share <= 1 + 1e-6


def test_weighted_baseline_approaches_the_current_policys_value_and_the_plain_mean_does_not():
    """A policy over three tokens and three positions, with all 27 sequences enumerated."""
    generator = torch.Generator().manual_seed(0)
    sequences = torch.tensor(list(itertools.product(range(3), repeat=3)))
    reward = (sequences == 0).float().mean(-1)
    old_logits = torch.randn(3, 3, generator=generator) / 2
    old, new = (
        logits.log_softmax(-1)[range(3), sequences] for logits in (old_logits, old_logits + torch.tensor([0.8, 0, 0]))
    )
    old_value, true_value = ((logprobs.sum(-1).exp() * reward).sum().item() for logprobs in (old, new))

    def errors(size):
        drawn = torch.multinomial(old.sum(-1).exp().expand(200, -1), size, replacement=True, generator=generator)
        plain = losses.group_advantages(reward[drawn], "none")
        log_weights = losses.log_importance_weights(new[drawn], old[drawn], torch.ones_like(new[drawn]))
        weighted = losses.importance_weighted_advantages(plain, log_weights, clip=None).advantages
        baselines = ((reward[drawn] - advantages)[:, 0] for advantages in (weighted, plain))
        return [(baseline - true_value).square().mean().sqrt().item() for baseline in baselines]

    weighted, plain = zip(*map(errors, (8, 64, 512, 4096)), strict=True)
    assert all(larger < smaller / 2 for smaller, larger in itertools.pairwise(weighted))
    assert weighted[-1] < 0.01
    assert true_value - old_value > 0.15
    assert plain[-1] == pytest.approx(true_value - old_value, rel=0.02)
