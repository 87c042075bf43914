"""The output head's elementwise operations on one slice of the vocabulary, in plain PyTorch."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

LOWEST_LOGIT = -1e30  # replaces the -inf with which a model may suppress a token, because 0 × -inf is NaN


@dataclass(frozen=True)
class LogitTransform:
    """The transform between a linear head and the softmax: `softcap · tanh(scale · x / softcap) / temperature`."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    def __call__(self, logits: Tensor) -> Tensor:
        if self.softcap is not None:
            return (logits * (self.scale / self.softcap)).tanh_() * (self.softcap / self.temperature)
        return logits if self.scale == self.temperature else logits * (self.scale / self.temperature)

    def slope(self, transformed: Tensor) -> Tensor | float:
        """Return the derivative of the transform, given its output."""
        linear = self.scale / self.temperature
        if self.softcap is None:
            return linear
        return (1 - (transformed * (self.temperature / self.softcap)).square()) * linear


class Slice(NamedTuple):
    """A head's untransformed logits for one slice of the vocabulary.

    Attributes:
        products: The output of the linear layer, with shape `[tokens, ids]`. A kernel may overwrite it.
        barred: The column whose probability is forced to 0, if the slice contains one.
        excluded: True for each entry whose probability is forced to 0 because a grammar did not allow it.
    """

    products: Tensor
    transform: LogitTransform
    barred: int | None = None
    excluded: Tensor | None = None

    def logits(self) -> Tensor:
        return self.fill_barred(self.transform(self.products.float()), LOWEST_LOGIT)

    def fill_barred(self, values: Tensor, fill: float) -> Tensor:
        """Overwrite the barred column and the excluded entries of `values` with `fill`, and return `values`."""
        if self.barred is not None:
            values[..., self.barred].fill_(fill)
        return values if self.excluded is None else values.masked_fill_(self.excluded, fill)


class Sums(NamedTuple):
    """The running state of an online softmax. Each field is an fp32 `[tokens, 1]` tensor that is updated in place.

    Attributes:
        peak: The largest logit so far.
        mass: Σ e^(logit − peak).
        target: The target's logit.
        moment: Σ e^(logit − peak) × (logit − peak), which gives the entropy.
        gap: Σ e^(logit − peak) × (logit − teacher's logit), which gives the reverse KL.
        total: Σ logit, without the barred and excluded ids.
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
    """The per-token inputs of the backward pass, each fp32 `[tokens, 1]`. The gradient of an unused output is None."""

    normalizer: Tensor
    entropy: Tensor
    gap: Tensor
    d_logprobs: Tensor
    d_entropy: Tensor | None
    d_kl: Tensor | None


class HeadKernel:
    """The operations that the chunked LM head runs on each slice of the vocabulary.

    `targets` is `[tokens, 1]`, relative to the slice's first id.
    """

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
        """Accumulate each model's slice into its sums. `moment` is updated if `entropy`, and `total` if `mean`."""
        logits, gaps = ours.logits(), None
        if mean:
            sums.total.add_(ours.fill_barred(logits, 0.0).sum(-1, keepdim=True))
            ours.fill_barred(logits, LOWEST_LOGIT)
        if theirs is not None:
            # The KL is computed from logit differences, so that identical heads give exactly 0.
            gaps = logits - (teacher_logits := theirs.logits())
            _add(teacher_sums, teacher_logits, targets, entropy=False, gaps=None)
        _add(sums, logits, targets, entropy, gaps)

    def gradient(self, ours: Slice, theirs: Slice | None, targets: Tensor, upstream: Upstream) -> Tensor:
        """Return the gradient with respect to the slice's untransformed logits, in their dtype."""
        logits = ours.logits()
        slope, factor = ours.transform.slope(logits), -upstream.d_logprobs
        if theirs is not None and upstream.d_kl is not None:
            factor = (logits - theirs.logits()).sub_(upstream.gap).mul_(upstream.d_kl).add_(factor)
        logprobs = logits.sub_(upstream.normalizer)
        if upstream.d_entropy is not None:
            factor = factor - upstream.d_entropy * (logprobs + upstream.entropy)
        column = targets.clamp(0, logits.size(-1) - 1)
        d_logits = logprobs.exp_().mul_(factor).scatter_add_(-1, column, upstream.d_logprobs * (column == targets))
        d_products = d_logits if isinstance(slope, float) and slope == 1 else d_logits.mul_(slope)
        return ours.fill_barred(d_products, 0.0).to(ours.products.dtype)


def _add(sums: Sums, logits: Tensor, targets: Tensor, entropy: bool, gaps: Tensor | None) -> None:
    """Accumulate one slice into `sums`, overwriting `logits` and `gaps`."""
    column = targets.clamp(0, logits.size(-1) - 1)
    sums.target.copy_(torch.where(column == targets, logits.gather(-1, column), sums.target))
    peak = torch.maximum(sums.peak, logits.amax(-1, keepdim=True))
    drop = sums.peak - peak
    shifted, rescale = logits.sub_(peak), drop.exp()
    terms = shifted.exp() if entropy else shifted.exp_()
    if entropy:
        sums.moment.add_(drop * sums.mass).mul_(rescale).add_(shifted.mul_(terms).sum(-1, keepdim=True))
    if gaps is not None:
        sums.gap.mul_(rescale).add_(gaps.mul_(terms).sum(-1, keepdim=True))
    sums.mass.mul_(rescale).add_(terms.sum(-1, keepdim=True))
    sums.peak.copy_(peak)
