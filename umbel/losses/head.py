"""From hidden states to what losses need of the softmax, one slice of the vocabulary at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# A CPU is fastest when a slice stays in its cache, and an accelerator when there are few kernel launches.
_CPU_CHUNK_ELEMENTS = 2**20
_ACCELERATOR_CHUNK_ELEMENTS = 2**26
_MIN_CHUNK_SIZE = 512
_LOWEST_LOGIT = -1e30  # a model may bar a token with -inf, and 0 × -inf is NaN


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


@dataclass(frozen=True)
class Head:
    """Logits that have not been multiplied out.

    Attributes:
        hidden: `[tokens, width]`. It sets the precision of the matrix products.
        weight: `[vocabulary, width]`, or None if `hidden` holds the logits already.
    """

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None = None
    transform: LogitTransform = LogitTransform()

    @property
    def vocabulary(self) -> int:
        return self.hidden.size(-1) if self.weight is None else len(self.weight)

    def at(self, temperature: float, vocabulary: int | None = None) -> "Head":
        """The same head at another temperature, over the first `vocabulary` ids."""
        head = replace(self, transform=replace(self.transform, temperature=temperature))
        if vocabulary is None or vocabulary >= self.vocabulary:
            return head
        if self.weight is None:
            return replace(head, hidden=self.hidden[:, :vocabulary])
        return replace(
            head, weight=self.weight[:vocabulary], bias=None if self.bias is None else self.bias[:vocabulary]
        )

    def logits(self, span: slice = slice(None)) -> Tensor:
        """A new fp32 tensor with the logits of the ids in `span`."""
        if self.weight is None:
            return self.transform(self.hidden[:, span].float().clamp(min=_LOWEST_LOGIT))
        weight, bias = (None if part is None else part[span].to(self.hidden.dtype) for part in (self.weight, self.bias))
        with torch.autocast(self.hidden.device.type, enabled=False):
            return self.transform(F.linear(self.hidden, weight, bias).float())  # type: ignore[arg-type]


class HeadScores(NamedTuple):
    """One fp32 value for each token. Those that were not asked for are 0.

    Attributes:
        logprobs: Of the targets. It is differentiable, as are `entropy` and `reverse_kl`.
        mean_logits: Over the vocabulary.
        reverse_kl: KL(head ‖ teacher), exactly.
    """

    logprobs: Tensor
    entropy: Tensor
    mean_logits: Tensor
    teacher_logprobs: Tensor
    reverse_kl: Tensor


def score_head(
    head: Head,
    targets: Tensor,
    teacher: Head | None = None,
    entropy: bool = False,
    mean_logits: bool = False,
    chunk_size: int | None = None,
) -> HeadScores:
    """No more than `tokens × chunk_size` logits of a head exist at a time, forward or backward."""
    if chunk_size is None:
        elements = _CPU_CHUNK_ELEMENTS if targets.device.type == "cpu" else _ACCELERATOR_CHUNK_ELEMENTS
        chunk_size = max(elements // max(len(targets), 1) // _MIN_CHUNK_SIZE, 1) * _MIN_CHUNK_SIZE
    job = _Job(targets, head.transform, teacher, entropy, mean_logits, chunk_size)
    return HeadScores(*_ChunkedHead.apply(head.hidden, head.weight, head.bias, job))


def chunked_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    transform: LogitTransform = LogitTransform(),
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each target's log-probability and each position's entropy, differentiable and in fp32.

    `hidden` is `[tokens, width]` and sets the precision of the matrix products. No more than
    `tokens × chunk_size` logits exist at a time, forward or backward.
    """
    return score_head(Head(hidden, weight, bias, transform), targets, entropy=True, chunk_size=chunk_size)[:2]


@dataclass(frozen=True)
class _Job:
    targets: Tensor
    transform: LogitTransform
    teacher: Head | None
    entropy: bool
    mean_logits: bool
    chunk_size: int

    def slices(self, vocabulary: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Each span of ids, with every target's column in it and whether the target lies there at all."""
        for start in range(0, vocabulary, self.chunk_size):
            stop, offset = min(start + self.chunk_size, vocabulary), self.targets.unsqueeze(-1) - start
            column = offset.clamp(0, stop - start - 1)
            yield slice(start, stop), column, column == offset


class _Softmax:
    """A softmax that sees its logits a slice at a time. Every tensor is `[tokens, 1]`.

    Attributes:
        mass: Σ e^(logit − peak). `moment` weighs each logit's depth below the peak by those terms, and `gap` its gap.
    """

    def __init__(self, zeros: Tensor) -> None:
        self.target = self.mass = self.moment = self.gap = zeros
        self.peak = zeros + torch.finfo(zeros.dtype).min / 2

    def add(self, logits: Tensor, column: Tensor, has_target: Tensor, entropy: bool, gaps: Tensor | None) -> None:
        """Overwrites `logits` and `gaps`."""
        self.target = torch.where(has_target, logits.gather(-1, column), self.target)
        peak = torch.maximum(self.peak, logits.amax(-1, keepdim=True))
        drop, self.peak = self.peak - peak, peak
        depths, fade = logits.sub_(peak), drop.exp()
        terms = depths.exp() if entropy else depths.exp_()
        if entropy:
            self.moment = (self.moment + drop * self.mass) * fade + depths.mul_(terms).sum(-1, keepdim=True)
        if gaps is not None:
            self.gap = self.gap * fade + gaps.mul_(terms).sum(-1, keepdim=True)
        self.mass = self.mass * fade + terms.sum(-1, keepdim=True)

    @property
    def normalizer(self) -> Tensor:
        return self.peak + self.mass.log()


class _ChunkedHead(torch.autograd.Function):
    """Slices run along the vocabulary, so each row of the weight's gradient is written exactly once."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor | None, bias: Tensor | None, job: _Job) -> tuple[Tensor, ...]:
        head = Head(hidden, weight, bias, job.transform)
        zeros = hidden.new_zeros(len(hidden), 1, dtype=torch.float32)
        ours, theirs, total = _Softmax(zeros), _Softmax(zeros), zeros.clone()
        for span, column, has_target in job.slices(head.vocabulary):
            logits, gaps = head.logits(span), None
            if job.mean_logits:
                total += logits.sum(-1, keepdim=True)
            if job.teacher is not None:
                # By the gaps between logits, so that equal heads give exactly 0.
                gaps = logits - (taught := job.teacher.logits(span))
                theirs.add(taught, column, has_target, entropy=False, gaps=None)
            ours.add(logits, column, has_target, job.entropy, gaps)

        normalizer, entropy, gap, taught, kl = ours.normalizer, zeros, zeros, zeros, zeros
        if job.entropy:
            entropy = ours.mass.log() - ours.moment / ours.mass
        if job.teacher is not None:
            gap, taught = ours.gap / ours.mass, theirs.target - theirs.normalizer
            kl = gap - (normalizer - theirs.normalizer)
        columns = (ours.target - normalizer, entropy, total / head.vocabulary, taught, kl)
        scores = HeadScores(*(column[:, 0].clone() for column in columns))

        ctx.job = job
        ctx.save_for_backward(hidden, weight, bias, normalizer, entropy, gap)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(scores.mean_logits, scores.teacher_logprobs)
        return tuple(scores)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, normalizer, entropy, gap = ctx.saved_tensors
        job, head = ctx.job, Head(hidden, weight, bias, ctx.job.transform)
        d_logprobs, d_entropy, _, _, d_kl = (None if grad is None else grad.unsqueeze(-1) for grad in grads)
        d_logprobs = torch.zeros_like(normalizer) if d_logprobs is None else d_logprobs
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = torch.empty_like(weight) if weight is not None and ctx.needs_input_grad[1] else None
        d_bias = torch.empty_like(bias) if bias is not None and ctx.needs_input_grad[2] else None

        for span, column, has_target in job.slices(head.vocabulary):
            logits = head.logits(span)
            slope, push = job.transform.slope(logits), -d_logprobs
            if d_kl is not None and job.teacher is not None:
                push = (logits - job.teacher.logits(span)).sub_(gap).mul_(d_kl).add_(push)
            logprobs = logits.sub_(normalizer)
            if d_entropy is not None and job.entropy:
                push = push - d_entropy * (logprobs + entropy)
            d_logits = logprobs.exp_().mul_(push).scatter_add_(-1, column, d_logprobs * has_target)
            d_logits = (d_logits if isinstance(slope, float) and slope == 1 else d_logits.mul_(slope)).to(hidden.dtype)
            if weight is None:
                d_hidden[:, span] = d_logits
                continue
            with torch.autocast(hidden.device.type, enabled=False):
                d_hidden += d_logits @ weight[span].to(hidden.dtype)
                if d_weight is not None:
                    d_weight[span] = d_logits.T @ hidden
            if d_bias is not None:
                d_bias[span] = d_logits.sum(0)
        return d_hidden.to(hidden.dtype), d_weight, d_bias, None
