"""On-policy distillation: the exact divergence at each token, and the discounted return of the sampled ones."""

import torch
import torch.nn.functional as F
from torch import Tensor

from umbel.losses.head import Head, HeadScores, score_head


def chunked_reverse_kl(student: Head, teacher: Head, targets: Tensor, chunk_size: int | None = None) -> HeadScores:
    """KL(student ‖ teacher) at each token, with both models' log-probabilities and the student's entropy.

    Both are normalised over the ids that they share. The teacher gets no gradient, and neither head ever holds more
    than `tokens × chunk_size` logits.
    """
    return chunked_divergence(student, teacher, targets, 1.0, chunk_size)


def chunked_divergence(
    student: Head, teacher: Head, targets: Tensor, beta: float, chunk_size: int | None = None
) -> HeadScores:
    """As `chunked_reverse_kl`, with a `divergence` between student q and teacher p as in arXiv 2306.13649.

    Args:
        beta: 0 gives KL(p ‖ q), and 1 gives KL(q ‖ p). Any between gives the generalised Jensen-Shannon divergence,
            β KL(p ‖ m) + (1 − β) KL(q ‖ m), where m = β p + (1 − β) q.
    """
    if not 0 <= beta <= 1:
        raise ValueError(f"`beta` is {beta!r}, but must be between 0 and 1.")
    shared = min(student.vocabulary, teacher.vocabulary)
    student, teacher = (head.at(head.transform.temperature, shared) for head in (student, teacher))
    return score_head(student, targets, teacher, entropy=True, chunk_size=chunk_size, beta=beta)


def discounted_returns(
    rewards: Tensor, mask: Tensor, gamma: float, length_normalization: bool = False, skip_own: bool = False
) -> Tensor:
    """R_t = Σ_{k ≥ t} γ^(k−t) r_k along each row of `[samples, tokens]`, counting only the tokens in `mask`.

    Args:
        length_normalization: Divide by Σ_{k ≥ t} γ^(k−t).
        skip_own: Leave r_t out of the sum, though not out of that divisor.
    """
    mask = mask.bool()
    returns, divisors = _sum_ahead(torch.stack([torch.where(mask, rewards.detach(), 0.0), mask.float()]), mask, gamma)
    if skip_own:
        returns = gamma * _ahead(returns, 1)
    if length_normalization:
        returns = returns / divisors.clamp(min=1)
    return torch.where(mask, returns, 0.0)


def _sum_ahead(values: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """Each round doubles the reach. Unlike a cumulative sum over γ^t, nothing is divided by a vanishing number."""
    discount, reach = torch.where(mask, gamma, 1.0), 1
    while reach < values.size(-1):
        values = values + discount * _ahead(values, reach)
        discount, reach = discount * _ahead(discount, reach), reach * 2
    return values


def _ahead(values: Tensor, steps: int) -> Tensor:
    return F.pad(values[..., steps:], (0, steps))
