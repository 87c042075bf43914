"""The head's elementwise work on one slice of the vocabulary, in torch's own operations."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

LOWEST_LOGIT = -1e30  # a model may bar a token with -inf, and 0 × -inf is NaN


@dataclass(frozen=True)
class LogitTransform:
    """What stands between a linear head and the softmax: `softcap · tanh(scale · x / softcap) / temperature`."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def __call__(self, logits: Tensor) -> Tensor:
        if self.softcap is not None:
            return (logits * (self.scale / self.softcap)).tanh_() * (self.softcap / self.temperature)
        return logits if self.scale == self.temperature else logits * (self.scale / self.temperature)

    def slope(self, transformed: Tensor) -> Tensor | float:
        """The derivative, given the transform's result."""
        linear = self.scale / self.temperature
        if self.softcap is None:
            return linear
        return (1 - (transformed * (self.temperature / self.softcap)).square()) * linear


class Slice(NamedTuple):
    """A head's `[tokens, ids]` products, before their transform. A kernel may overwrite them.

    Attributes:
        barred: The column whose probability is 0, if the slice has one.
    """

    products: Tensor
    transform: LogitTransform
    barred: int | None = None

    def logits(self) -> Tensor:
        return self.barring(self.transform(self.products.float()), LOWEST_LOGIT)

    def barring(self, values: Tensor, fill: float) -> Tensor:
        """Overwrite the barred column of `values`."""
        if self.barred is not None:
            values[..., self.barred].fill_(fill)
        return values


class Sums(NamedTuple):
    """A softmax that sees its logits a slice at a time. Each is fp32 `[tokens, 1]`, and is updated in place.

    Attributes:
        mass: Σ e^(logit − peak).
        target: The target's logit.
        moment: The same terms, each times its logit's depth below the peak.
        gap: The same terms, each times its logit less the teacher's.
        total: Σ logit, without the barred one.
    """

    peak: Tensor
    mass: Tensor
    target: Tensor
    moment: Tensor
    gap: Tensor
    total: Tensor

    @classmethod
    def empty(cls, tokens: int, device: torch.device) -> "Sums":
        sums = cls(*(torch.zeros(tokens, 1, dtype=torch.float32, device=device) for _ in cls._fields))
        sums.peak.fill_(torch.finfo(torch.float32).min / 2)
        return sums

    @property
    def normalizer(self) -> Tensor:
        return self.peak + self.mass.log()


class Upstream(NamedTuple):
    """What the backward pass needs of each token, as fp32 `[tokens, 1]`. An unused output's gradient is None."""

    normalizer: Tensor
    entropy: Tensor
    gap: Tensor
    d_logprobs: Tensor
    d_entropy: Tensor | None
    d_kl: Tensor | None


class HeadKernel:
    """`targets` is `[tokens, 1]`, and counts from the slice's first id."""

    def add(
        self,
        ours: Slice,
        theirs: Slice | None,
        targets: Tensor,
        sums: Sums,
        teacher_sums: Sums,
        entropy: bool,
        mean: bool,
    ) -> None:
        """Take each model's slice into its sums. The moment and the total are kept on request."""
        logits, gaps = ours.logits(), None
        if mean:
            sums.total.add_(ours.barring(logits, 0.0).sum(-1, keepdim=True))
            ours.barring(logits, LOWEST_LOGIT)
        if theirs is not None:
            # By the gaps between logits, so that equal heads give exactly 0.
            gaps = logits - (teacher_logits := theirs.logits())
            _add(teacher_sums, teacher_logits, targets, entropy=False, gaps=None)
        _add(sums, logits, targets, entropy, gaps)

    def gradient(self, ours: Slice, theirs: Slice | None, targets: Tensor, upstream: Upstream) -> Tensor:
        """With respect to the slice's products, and in their precision."""
        logits = ours.logits()
        slope, push = ours.transform.slope(logits), -upstream.d_logprobs
        if theirs is not None and upstream.d_kl is not None:
            push = (logits - theirs.logits()).sub_(upstream.gap).mul_(upstream.d_kl).add_(push)
        logprobs = logits.sub_(upstream.normalizer)
        if upstream.d_entropy is not None:
            push = push - upstream.d_entropy * (logprobs + upstream.entropy)
        column = targets.clamp(0, logits.size(-1) - 1)
        d_logits = logprobs.exp_().mul_(push).scatter_add_(-1, column, upstream.d_logprobs * (column == targets))
        d_products = d_logits if isinstance(slope, float) and slope == 1 else d_logits.mul_(slope)
        return ours.barring(d_products, 0.0).to(ours.products.dtype)


def _add(sums: Sums, logits: Tensor, targets: Tensor, entropy: bool, gaps: Tensor | None) -> None:
    """Overwrites `logits` and `gaps`."""
    column = targets.clamp(0, logits.size(-1) - 1)
    sums.target.copy_(torch.where(column == targets, logits.gather(-1, column), sums.target))
    peak = torch.maximum(sums.peak, logits.amax(-1, keepdim=True))
    drop = sums.peak - peak
    depths, fade = logits.sub_(peak), drop.exp()
    terms = depths.exp() if entropy else depths.exp_()
    if entropy:
        sums.moment.add_(drop * sums.mass).mul_(fade).add_(depths.mul_(terms).sum(-1, keepdim=True))
    if gaps is not None:
        sums.gap.mul_(fade).add_(gaps.mul_(terms).sum(-1, keepdim=True))
    sums.mass.mul_(fade).add_(terms.sum(-1, keepdim=True))
    sums.peak.copy_(peak)
