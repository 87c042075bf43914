"""Losses for on-policy distillation: exact per-token divergences, and discounted returns of the sampled tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from umbel.losses.head import Head, HeadScores, score_head


def chunked_reverse_kl(student: Head, teacher: Head, targets: Tensor, chunk_size: int | None = None) -> HeadScores:
    """Compute KL(student ‖ teacher) at each token, with both models' log-probabilities and the student's entropy.

    Both distributions are normalized over the vocabulary that the models share. The teacher gets no gradient, and
    neither head materializes more than `tokens × chunk_size` logits at a time.
    """
    return chunked_divergence(student, teacher, targets, 1.0, chunk_size)


def chunked_divergence(
    student: Head, teacher: Head, targets: Tensor, beta: float, chunk_size: int | None = None
) -> HeadScores:
    """Compute the scores of `chunked_reverse_kl`, and a `divergence` between the student q and the teacher p.

    Args:
        beta: The choice of divergence, as in arXiv 2306.13649. 0 gives KL(p ‖ q), and 1 gives KL(q ‖ p). A value in
            between gives the generalized Jensen-Shannon divergence β KL(p ‖ m) + (1 − β) KL(q ‖ m), where
            m = β p + (1 − β) q.
    """
    if not 0 <= beta <= 1:
        raise ValueError(f"`beta` is {beta!r}, but must be between 0 and 1.")
    shared = min(student.vocabulary, teacher.vocabulary)
    student, teacher = (head.at(head.transform.temperature, shared) for head in (student, teacher))
    return score_head(student, targets, teacher, entropy=True, chunk_size=chunk_size, beta=beta)


def discounted_returns(
    rewards: Tensor, mask: Tensor, gamma: float, length_normalization: bool = False, skip_own: bool = False
) -> Tensor:
    """Compute R_t = Σ_{k ≥ t} γ^(k−t) r_k along each row of `[samples, tokens]`, counting only the tokens in `mask`.

    Args:
        length_normalization: Whether to divide R_t by Σ_{k ≥ t} γ^(k−t).
        skip_own: Whether to leave r_t out of R_t. The divisor of `length_normalization` still counts token t.
    """
    mask = mask.bool()
    returns, divisors = _discounted_suffix_sums(
        torch.stack([torch.where(mask, rewards.detach(), 0.0), mask.float()]), mask, gamma
    )
    if skip_own:
        returns = gamma * _shift_left(returns, 1)
    if length_normalization:
        returns = returns / divisors.clamp(min=1)
    return torch.where(mask, returns, 0.0)


def _discounted_suffix_sums(values: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """Compute discounted suffix sums with a parallel scan, which doubles the summed distance in each iteration.

    A cumulative sum of γ^t r_t would have to be divided by γ^t, which underflows.
    """
    discount, reach = torch.where(mask, gamma, 1.0), 1
    while reach < values.size(-1):
        values = values + discount * _shift_left(values, reach)
        discount, reach = discount * _shift_left(discount, reach), reach * 2
    return values


def _shift_left(values: Tensor, steps: int) -> Tensor:
    return F.pad(values[..., steps:], (0, steps))
