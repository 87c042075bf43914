"""Per-token policy losses before reduction. The arguments broadcast to `[samples, tokens]`."""

import math

import torch
from torch import Tensor


def clipped_surrogate(
    ratio: Tensor,
    advantages: Tensor,
    epsilon_low: float = 0.2,
    epsilon_high: float = 0.2,
    delta: float | None = None,
) -> Tensor:
    """Return PPO's clipped surrogate loss. If `delta` is set, it also caps the ratio for negative advantages."""
    capped = ratio if delta is None else ratio.clamp(max=delta)
    clipped = ratio.clamp(1 - epsilon_low, 1 + epsilon_high)
    return -torch.minimum(capped * advantages, clipped * advantages)


def cispo_surrogate(ratio: Tensor, advantages: Tensor, logprobs: Tensor, max_ratio: float = 5.0) -> Tensor:
    """Return the CISPO loss, which is REINFORCE with a truncated importance weight, so every token keeps a gradient."""
    return -ratio.detach().clamp(max=max_ratio) * advantages * logprobs


def sapo_surrogate(
    ratio: Tensor, advantages: Tensor, temperature_pos: float = 1.0, temperature_neg: float = 1.05
) -> Tensor:
    """Return the SAPO loss, which replaces PPO's hard clipping with a sigmoid gate that has slope 1 at a ratio of 1."""
    temperature = torch.where(advantages > 0, temperature_pos, temperature_neg)
    return -4 / temperature * torch.sigmoid(temperature * (ratio - 1)) * advantages


def vespo_surrogate(
    log_weight: Tensor,
    advantages: Tensor,
    logprobs: Tensor,
    positive: tuple[float, float] = (2.0, 3.0),
    negative: tuple[float, float] = (3.0, 2.0),
) -> Tensor:
    """Return the VESPO loss, which is REINFORCE weighted by W^k · e^{λ(1 − W)} for a completion's importance weight W.

    `log_weight` is log W, with shape `[samples, 1]`. `positive` and `negative` give (k, λ) for each sign of the
    advantage.
    """
    log_weight = log_weight.detach().clamp(math.log(1e-8), 20.0)
    power = torch.where(advantages >= 0, positive[0], negative[0])
    decay = torch.where(advantages >= 0, positive[1], negative[1])
    return -torch.exp(power * log_weight - decay * log_weight.expm1()) * advantages * logprobs
