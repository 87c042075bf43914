"""A chunked output head, which computes softmax statistics from hidden states one vocabulary slice at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from umbel.kernels.bitmasks import AllowedTokens
from umbel.kernels.head_divergence import Divergence
from umbel.kernels.head_plain import LOWEST_LOGIT, HeadKernel, LogitTransform, Slice, Sums, Upstream

# A CPU is fastest when a slice stays in its cache, and an accelerator when there are few kernel launches.
_CPU_CHUNK_ELEMENTS = 2**20
_ACCELERATOR_CHUNK_ELEMENTS = 2**26
_MIN_CHUNK_SIZE = 512


@dataclass(frozen=True)
class Head:
    """The inputs of an output head, from which logits can be computed one slice of the vocabulary at a time.

    Attributes:
        hidden: The hidden states, with shape `[tokens, width]`. Their dtype is the compute dtype of the matrix
            products.
        weight: The head's weight, with shape `[vocabulary, width]`, or None if `hidden` already holds the logits.
        transform: The scale, soft cap and temperature to apply to the logits.
        barred: A token id whose probability is forced to exactly 0. An id outside the vocabulary has no effect.
        allowed: The ids over which each token is normalized, if a grammar restricted them. A teacher that is compared
            with this head is restricted in the same way.
    """

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None = None
    transform: LogitTransform = LogitTransform()
    barred: int | None = None
    allowed: AllowedTokens | None = None

    @property
    def kernel(self) -> HeadKernel:
        return HeadKernel()

    @property
    def vocabulary(self) -> int:
        return self.hidden.size(-1) if self.weight is None else len(self.weight)

    def at(self, temperature: float, vocabulary: int | None = None) -> "Head":
        """Return a copy of the head with another temperature, restricted to the first `vocabulary` ids."""
        head = replace(self, transform=replace(self.transform, temperature=temperature))
        if vocabulary is None or vocabulary >= self.vocabulary:
            return head
        if self.weight is None:
            return replace(head, hidden=self.hidden[:, :vocabulary])
        return replace(
            head, weight=self.weight[:vocabulary], bias=None if self.bias is None else self.bias[:vocabulary]
        )

    def of(self, tokens: Tensor) -> "Head":
        """Return a copy of the head that has only the hidden states at the indices `tokens`."""
        allowed = self.allowed and self.allowed._replace(rows=self.allowed.rows.index_select(0, tokens))
        return replace(self, hidden=self.hidden.index_select(0, tokens), allowed=allowed)

    def logits(self, span: slice = slice(None)) -> Tensor:
        """Compute the logits of the ids in `span`, as a new fp32 tensor."""
        return self.products(span).logits()

    def products(self, span: slice) -> Slice:
        """Compute the untransformed logits of the ids in `span`, in a new tensor that the caller may overwrite."""
        rest = (
            self.transform,
            self.barred_column(span),
            self.allowed and self.allowed.excluded(range(self.vocabulary)[span]),
        )
        if self.weight is None:
            return Slice(self.hidden[:, span].float().clamp(min=LOWEST_LOGIT), *rest)
        weight, bias = (None if part is None else part[span].to(self.hidden.dtype) for part in (self.weight, self.bias))
        with torch.autocast(self.hidden.device.type, enabled=False):
            return Slice(F.linear(self.hidden, weight, bias), *rest)  # type: ignore[arg-type]

    def barred_column(self, span: slice = slice(None)) -> int | None:
        """Return the index of the barred id within `span`, or None if `span` does not contain it."""
        if self.barred is None:
            return None
        ids = range(self.vocabulary)[span]
        return ids.index(self.barred) if self.barred in ids else None


class FusedHead(Head):
    """A `Head` whose elementwise operations run in Triton kernels."""

    @property
    def kernel(self) -> HeadKernel:
        from umbel.kernels.head_triton import TritonHeadKernel

        return TritonHeadKernel()


class HeadScores(NamedTuple):
    """The scores of an output head, each with one fp32 value per token. Scores that were not requested are 0.

    Attributes:
        logprobs: The log-probability of the target, with gradients.
        entropy: The entropy of the head's distribution, with gradients.
        mean_logits: The mean logit over the vocabulary, without the ids whose probability is forced to 0.
        teacher_logprobs: The log-probability of the target under the teacher.
        reverse_kl: The exact KL(head ‖ teacher), with gradients.
        is_top: 1 if no id has a higher logit than the target, and 0 otherwise.
        divergence: The divergence from the teacher that `beta` selects, with gradients.
    """

    logprobs: Tensor
    entropy: Tensor
    mean_logits: Tensor
    teacher_logprobs: Tensor
    reverse_kl: Tensor
    is_top: Tensor
    divergence: Tensor


def score_head(
    head: Head,
    targets: Tensor,
    teacher: Head | None = None,
    entropy: bool = False,
    mean_logits: bool = False,
    chunk_size: int | None = None,
    beta: float = 1.0,
) -> HeadScores:
    """Compute the log-probabilities of `targets`, and the other requested scores.

    No head materializes more than `tokens × chunk_size` logits at a time, in the forward or the backward pass. `beta`
    is 0 for the forward KL, 1 for the reverse KL, and in between for the Jensen-Shannon divergence.
    """
    return _scores(head, targets, teacher, entropy, mean_logits, chunk_size, beta)[0]


def score_with_others(head: Head, targets: Tensor, others: Tensor, **options: Any) -> tuple[HeadScores, Tensor]:
    """Return the result of `score_head`, and by how much the logit of each id in `others` exceeds its target's.

    `others` has the shape `[tokens, k]`. Both results come from one pass over the vocabulary, and have gradients.
    """
    scores, logits = _scores(head, targets, picks=torch.cat([targets[:, None], others], dim=1), **options)
    # A target's gap to itself gets no gradient. Its two large parts would not cancel in half precision.
    return scores, (logits[:, 1:] - logits[:, :1]).masked_fill(others == targets[:, None], 0.0)


def _scores(
    head: Head,
    targets: Tensor,
    teacher: Head | None = None,
    entropy: bool = False,
    mean_logits: bool = False,
    chunk_size: int | None = None,
    beta: float = 1.0,
    picks: Tensor | None = None,
) -> tuple[HeadScores, Tensor]:
    if chunk_size is None:
        chunk_size = default_chunk_size(len(targets), on_cpu=targets.device.type == "cpu")
    bare = partial(Head, transform=head.transform, barred=head.barred, allowed=head.allowed)
    job = _Job(head.kernel, targets, bare, teacher, entropy, mean_logits, chunk_size, beta, picks)
    *columns, picked = _ChunkedHead.apply(head.hidden, head.weight, head.bias, job)
    values = HeadScores(*columns)
    return values._replace(divergence=values.reverse_kl) if beta == 1 else values, picked


def default_chunk_size(tokens: int, on_cpu: bool = False) -> int:
    """Return the number of vocabulary ids in one slice of logits."""
    elements = _CPU_CHUNK_ELEMENTS if on_cpu else _ACCELERATOR_CHUNK_ELEMENTS
    return max(elements // max(tokens, 1) // _MIN_CHUNK_SIZE, 1) * _MIN_CHUNK_SIZE


def chunked_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    transform: LogitTransform = LogitTransform(),
    chunk_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each target's log-probability and the entropy at each position, in fp32 and with gradients.

    `hidden` has shape `[tokens, width]`, and its dtype is the compute dtype of the matrix products. No more than
    `tokens × chunk_size` logits are materialized at a time, in the forward or the backward pass.
    """
    return score_head(Head(hidden, weight, bias, transform), targets, entropy=True, chunk_size=chunk_size)[:2]


@dataclass(frozen=True)
class _Job:
    kernel: HeadKernel
    targets: Tensor
    head: Callable[[Tensor, Tensor | None, Tensor | None], Head]  # takes the hidden states, the weight and the bias
    teacher: Head | None
    entropy: bool
    mean_logits: bool
    chunk_size: int
    beta: float
    picks: Tensor | None  # the `[tokens, k]` ids whose logits are returned too

    def picks_in(self, span: slice) -> tuple[Tensor, Tensor]:
        """Return a column of the slice for each pick, and whether the pick lies in the slice."""
        assert self.picks is not None
        columns = (self.picks - span.start).clamp(0, span.stop - span.start - 1)
        return columns, columns + span.start == self.picks

    def slices(self, head: Head, teacher: Head | None) -> Iterator[tuple[slice, Slice, Slice | None, Tensor]]:
        """Yield each span of ids, both heads' untransformed logits for it, and the targets relative to its start."""
        for start in range(0, head.vocabulary, self.chunk_size):
            span = slice(start, min(start + self.chunk_size, head.vocabulary))
            products = head.products(span)
            teacher_products = None if teacher is None else teacher.products(span)._replace(excluded=products.excluded)
            yield span, products, teacher_products, self.targets.unsqueeze(-1) - start


class _ChunkedHead(torch.autograd.Function):
    """The autograd function behind `score_head`.

    It slices along the vocabulary, so each row of the weight's gradient is written exactly once.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor | None, bias: Tensor | None, job: _Job) -> tuple[Tensor, ...]:
        head = job.head(hidden, weight, bias)
        ours, theirs = (Sums.empty(len(hidden), hidden.device) for _ in range(2))
        picked = hidden.new_zeros(0 if job.picks is None else job.picks.shape, dtype=torch.float32)
        for span, products, teacher_products, targets in job.slices(head, job.teacher):
            if job.picks is not None:
                columns, is_here = job.picks_in(span)
                picked = torch.where(is_here, products.products.gather(1, columns), picked)
            job.kernel.add(products, teacher_products, targets, ours, theirs, job.entropy, job.mean_logits)

        normalizer = ours.normalizer
        entropy = mean = gap = teacher_logprobs = kl = torch.zeros_like(normalizer)
        if job.entropy:
            entropy = ours.mass.log() - ours.moment / ours.mass
        if job.mean_logits:
            ids = head.vocabulary - (head.barred_column() is not None)
            mean = ours.total / (head.allowed.counts(head.vocabulary).clamp(max=ids) if head.allowed else ids)
        if job.teacher is not None:
            gap, teacher_logprobs = ours.gap / ours.mass, theirs.target - theirs.normalizer
            kl = gap - (normalizer - theirs.normalizer)
        divergence = own_term = torch.zeros_like(normalizer)
        if job.teacher is not None and job.beta < 1:
            measure = Divergence(job.beta, normalizer, theirs.normalizer)
            for _, products, teacher_products, _ in job.slices(head, job.teacher):
                assert teacher_products is not None
                part, own_part = measure.sums(products, teacher_products)
                divergence, own_term = divergence + part, own_term + own_part
        is_top = (ours.target >= ours.peak).float()
        table = ours.target - normalizer, entropy, mean, teacher_logprobs, kl, is_top, divergence
        scores = HeadScores(*(each[:, 0].clone() for each in table))
        picked = head.transform(picked)

        ctx.job = job
        ctx.save_for_backward(hidden, weight, bias, normalizer, entropy, gap, theirs.normalizer, own_term, picked)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(scores.mean_logits, scores.teacher_logprobs, scores.is_top)
        return *scores, picked

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, normalizer, entropy, gap, teacher_normalizer, own_term, picked = ctx.saved_tensors
        job, head = ctx.job, ctx.job.head(hidden, weight, bias)
        *of_scores, d_picked = grads
        d_logprobs, d_entropy, _, _, d_kl, _, d_divergence = (g if g is None else g[:, None] for g in of_scores)
        d_picked = None if d_picked is None else d_picked * head.transform.slope(picked)
        d_logprobs = torch.zeros_like(normalizer) if d_logprobs is None else d_logprobs
        upstream = Upstream(normalizer, entropy, gap, d_logprobs, d_entropy if job.entropy else None, d_kl)
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = torch.empty_like(weight) if weight is not None and ctx.needs_input_grad[1] else None
        d_bias = torch.empty_like(bias) if bias is not None and ctx.needs_input_grad[2] else None

        measure = Divergence(job.beta, normalizer, teacher_normalizer)
        teacher = None if d_kl is None and d_divergence is None else job.teacher
        for span, products, teacher_products, targets in job.slices(head, teacher):
            d_extra = None
            if teacher_products is not None and d_divergence is not None:  # before the kernel overwrites `products`
                d_extra = measure.gradient(products, teacher_products, own_term, d_divergence)
            d_products = job.kernel.gradient(products, teacher_products, targets, upstream)
            d_products = d_products if d_extra is None else d_extra.add_(d_products).to(d_products.dtype)
            if d_picked is not None and job.picks is not None:
                columns, is_here = job.picks_in(span)
                d_products.scatter_add_(1, columns, (d_picked * is_here).to(d_products.dtype))
            if weight is None:
                d_hidden[:, span] = d_products
                continue
            with torch.autocast(hidden.device.type, enabled=False):
                d_hidden += d_products @ weight[span].to(hidden.dtype)
                if d_weight is not None:
                    d_weight[span] = d_products.T @ hidden
            if d_bias is not None:
                d_bias[span] = d_products.sum(0)
        return d_hidden.to(hidden.dtype), d_weight, d_bias, None
