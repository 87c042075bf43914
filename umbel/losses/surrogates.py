"""Per-token policy losses, before any reduction. Arguments broadcast to `[samples, tokens]`."""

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
    """PPO's pessimistic bound. `delta` also caps the ratio where the advantage is negative."""
    capped = ratio if delta is None else ratio.clamp(max=delta)
    clipped = ratio.clamp(1 - epsilon_low, 1 + epsilon_high)
    return -torch.minimum(capped * advantages, clipped * advantages)


def cispo_surrogate(ratio: Tensor, advantages: Tensor, logprobs: Tensor, max_ratio: float = 5.0) -> Tensor:
    """REINFORCE under a truncated importance weight, so that no token loses its gradient."""
    return -ratio.detach().clamp(max=max_ratio) * advantages * logprobs


def sapo_surrogate(
    ratio: Tensor, advantages: Tensor, temperature_pos: float = 1.0, temperature_neg: float = 1.05
) -> Tensor:
    """A sigmoid gate in place of the hard clip, with slope 1 on-policy."""
    temperature = torch.where(advantages > 0, temperature_pos, temperature_neg)
    return -4 / temperature * torch.sigmoid(temperature * (ratio - 1)) * advantages


def vespo_surrogate(
    log_weight: Tensor,
    advantages: Tensor,
    logprobs: Tensor,
    positive: tuple[float, float] = (2.0, 3.0),
    negative: tuple[float, float] = (3.0, 2.0),
) -> Tensor:
    """REINFORCE under the kernel W^k · e^{λ(1 − W)} of each completion's importance weight W.

    `log_weight` is `[samples, 1]`. `positive` and `negative` give (k, λ) for each sign of the advantage.
    """
    log_weight = log_weight.detach().clamp(math.log(1e-8), 20.0)
    power = torch.where(advantages >= 0, positive[0], negative[0])
    decay = torch.where(advantages >= 0, positive[1], negative[1])
    return -torch.exp(power * log_weight - decay * log_weight.expm1()) * advantages * logprobs
