"""The forward KL and Jensen-Shannon divergences on one slice of the vocabulary, in plain PyTorch.

Both need the log-normalizers of the two softmaxes, so the chunked head computes them in a second pass over the slices.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from umbel.kernels.head_plain import Slice


class Divergence(NamedTuple):
    """The divergence β KL(p ‖ m) + (1 − β) KL(q ‖ m) between student q and teacher p, where m = β p + (1 − β) q.

    At β = 0, the divergence is defined as KL(p ‖ q).

    Attributes:
        beta: The mixture weight, which must be less than 1.
        normalizer, teacher_normalizer: The log-sum-exp of each model's logits, with shape `[tokens, 1]`.
    """

    beta: float
    normalizer: Tensor
    teacher_normalizer: Tensor

    def sums(self, ours: Slice, theirs: Slice) -> tuple[Tensor, Tensor]:
        """Return the slice's contributions to the divergence and to its student term, each of shape `[tokens, 1]`.

        The backward pass needs the student term, which is (1 − β) KL(q ‖ m).
        """
        logq, logp = ours.logits() - self.normalizer, theirs.logits() - self.teacher_normalizer
        gaps = logp - logq
        if not self.beta:
            total = gaps.mul_(logp.exp_()).sum(-1, keepdim=True)
            return total, torch.zeros_like(total)
        own = _against_mixture(gaps, 1 - self.beta).mul_(logq.exp_()).sum(-1, keepdim=True)
        return own + _against_mixture(gaps.neg_(), self.beta).mul_(logp.exp_()).sum(-1, keepdim=True), own

    def gradient(self, ours: Slice, theirs: Slice, own: Tensor, upstream: Tensor) -> Tensor:
        """Return the fp32 gradient with respect to the student's untransformed logits.

        `own` is the student term, summed over the whole vocabulary.
        """
        logits = ours.logits()
        logq, logp = logits - self.normalizer, theirs.logits() - self.teacher_normalizer
        if self.beta:
            d_logits = _against_mixture(logp.sub_(logq), 1 - self.beta).sub_(own).mul_(logq.exp_())
        else:
            d_logits = logq.exp_().sub_(logp.exp_())
        return ours.fill_barred(d_logits.mul_(upstream).mul_(ours.transform.slope(logits)), 0.0)


def _against_mixture(gaps: Tensor, share: float) -> Tensor:
    """Return share × log(a / m), where m = share × a + (1 − share) × b and `gaps` is log(b / a)."""
    return torch.logaddexp(gaps + math.log1p(-share), gaps.new_full((), math.log(share))).mul_(-share)
