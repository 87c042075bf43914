"""The loss terms on their own. Their values and gradients in training are checked against the oracle elsewhere."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from umbel import losses


def test_kl_has_the_true_value_and_gradient_in_expectation():
    logits = torch.tensor([0.8, 0.2]).log().requires_grad_()
    logprobs = logits.log_softmax(-1)
    ratio = losses.importance_ratio(logprobs, logprobs.detach(), torch.ones(2))
    kl = (logprobs.detach().exp() * ratio * losses.kl_penalty(logprobs, torch.tensor(0.5).log())).sum()
    kl.backward()

    assert kl.item() == pytest.approx(0.19274, abs=1e-5)
    assert logits.grad.tolist() == pytest.approx([0.22181, -0.22181], abs=1e-5)


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_a_huge_log_ratio_in_a_masked_place_is_harmless(level):
    logprobs = torch.tensor([[-1.0, 0.0]], requires_grad=True)
    ratio = losses.importance_ratio(logprobs, torch.tensor([[-1.0, -200]]), torch.tensor([[1, 0]]), level)
    losses.token_sum(losses.clipped_surrogate(ratio, torch.ones(1, 2)), torch.tensor([[1, 0]])).sum().backward()
    assert logprobs.grad.tolist() == [[-1, 0]]


@given(st.floats(-3, 3))
def test_on_policy_every_surrogate_has_the_gradient_of_reinforce(advantage):
    logprobs, advantages = torch.tensor([[-0.7]], requires_grad=True), torch.tensor([[advantage]])
    log_ratio = logprobs - logprobs.detach()
    for loss in (
        losses.clipped_surrogate(log_ratio.exp(), advantages),
        losses.cispo_surrogate(log_ratio.exp(), advantages, logprobs),
        losses.sapo_surrogate(log_ratio.exp(), advantages),
        losses.vespo_surrogate(log_ratio, advantages, logprobs),
    ):
        (gradient,) = torch.autograd.grad(loss, logprobs, retain_graph=True)
        assert gradient.item() == pytest.approx(-advantage, abs=1e-6)


@given(st.lists(st.integers(1, 50), min_size=6, max_size=6), st.sampled_from(["dapo", "grpo", "bnpo"]))
def test_weights_of_a_mean_sum_to_one(lengths, loss_type):
    lengths = torch.tensor(lengths).view(2, 3)
    assert (losses.loss_weights(lengths, loss_type) * lengths).sum().item() == pytest.approx(1)


@given(st.integers(1, 40), st.sampled_from([0.0, 0.2, 0.25, 0.5, 0.9, 1.0]), st.integers(0, 99))
def test_entropy_mask_keeps_what_reaches_the_quantile(count, quantile, seed):
    entropy = torch.randperm(40, generator=torch.Generator().manual_seed(seed)).double().view(5, 8)
    mask = (torch.arange(40) < count).view(5, 8)
    expected = mask & (entropy >= torch.quantile(entropy[mask], 1 - quantile) - 1e-9)
    assert torch.equal(losses.top_entropy_mask(entropy, mask, quantile), expected)


def test_entropy_coefficient_stays_within_its_bounds():
    assert losses.adapt_entropy_coef(0.1, entropy=0.1, target=0.2, delta=0.05) == pytest.approx(0.15)
    assert losses.adapt_entropy_coef(0.01, entropy=0.3, target=0.2, delta=0.05) == 0
    assert losses.adapt_entropy_coef(0.1, entropy=0.1, target=0.2, delta=0.05, bounds=(0, 0.12)) == 0.12


def test_router_loss_counts_a_token_as_often_as_it_is_told():
    logits = torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(0))
    repeated = losses.router_balance_loss(list(logits[:, [0, 0, 0, 1]]), 2, torch.ones(4))
    assert losses.router_balance_loss(list(logits), 2, torch.tensor([3, 1, 0])) == pytest.approx(repeated.item())


@pytest.mark.parametrize(
    "call",
    [
        lambda x: losses.group_advantages(x, "std"),
        lambda x: losses.importance_ratio(x, x, x, "word"),
        lambda x: losses.log_importance_weights(x, x, x, "token"),
        lambda x: losses.loss_weights(x, "ppo"),
    ],
)
def test_an_unknown_choice_is_refused(call):
    with pytest.raises(ValueError, match="Choose"):
        call(torch.full((1, 2), math.pi))
