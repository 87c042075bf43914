"""The output head's elementwise operations in Triton.

The forward and the backward pass each read a slice once, and neither stores an fp32 copy of it.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from umbel.kernels.head_plain import LOWEST_LOGIT, HeadKernel, LogitTransform, Slice, Sums, Upstream

_BLOCK = 2048
_LOWEST = tl.constexpr(LOWEST_LOGIT)


class TritonHeadKernel(HeadKernel):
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
        other, products = theirs or ours, _products(ours)
        tokens, width = products.shape
        _add[(tokens,)](
            products, _products(theirs) if theirs else products, targets, *sums, *teacher_sums[:3],
            width, *_factors(ours.transform), *_factors(other.transform), _barred(ours), _barred(other),
            CAPS=ours.transform.softcap is not None, TEACHER_CAPS=other.transform.softcap is not None,
            TEACHER=theirs is not None, BLOCK=_BLOCK,
        )  # fmt: skip

    def gradient(self, ours: Slice, theirs: Slice | None, targets: Tensor, upstream: Upstream) -> Tensor:
        other, products = theirs or ours, _products(ours)
        tokens, width = products.shape
        columns = [(upstream.d_logprobs if each is None else each).contiguous() for each in upstream]
        _gradient[tokens, triton.cdiv(width, _BLOCK)](
            products, _products(theirs) if theirs else products, targets, *columns,
            width, *_factors(ours.transform), *_factors(other.transform), _barred(ours), _barred(other),
            CAPS=ours.transform.softcap is not None, TEACHER_CAPS=other.transform.softcap is not None,
            TEACHER=theirs is not None and upstream.d_kl is not None, ENTROPY=upstream.d_entropy is not None,
            BLOCK=_BLOCK,
        )  # fmt: skip
        return products


def _products(part: Slice) -> Tensor:
    """Return the slice's products, with -inf in the excluded entries. The kernels treat those as barred."""
    values = part.products.contiguous()
    return values if part.excluded is None else values.masked_fill_(part.excluded, -math.inf)


def _barred(part: Slice) -> int:
    return -1 if part.barred is None else part.barred


def _factors(transform: LogitTransform) -> tuple[float, float]:
    """Return `inner` and `outer` such that the transform is `tanh(x · inner) · outer`, or `x · inner` without a cap."""
    if transform.softcap is None:
        return transform.scale / transform.temperature, 1.0
    return transform.scale / transform.softcap, transform.softcap / transform.temperature


# fmt: off
@triton.jit
def _logits(
    products: tl.tensor, is_real: tl.tensor, is_barred: tl.tensor, inner: tl.tensor, outer: tl.tensor,
    CAPS: tl.constexpr,
) -> tl.tensor:
    values = tl.load(products, mask=is_real, other=0.0).to(tl.float32)
    logits = values * inner
    if CAPS:
        logits = (2 * tl.sigmoid(2 * logits) - 1) * outer
    return tl.where(is_barred | (values <= _LOWEST), _LOWEST, logits)


@triton.jit(do_not_specialize=["barred", "teacher_barred"])
def _add(
    products: tl.tensor, teacher_products: tl.tensor, targets: tl.tensor,
    peaks: tl.tensor, masses: tl.tensor, hits: tl.tensor, moments: tl.tensor, gaps: tl.tensor, totals: tl.tensor,
    teacher_peaks: tl.tensor, teacher_masses: tl.tensor, teacher_hits: tl.tensor,
    width: tl.tensor, inner: tl.tensor, outer: tl.tensor, teacher_inner: tl.tensor, teacher_outer: tl.tensor,
    barred: tl.tensor, teacher_barred: tl.tensor,
    CAPS: tl.constexpr, TEACHER_CAPS: tl.constexpr, TEACHER: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Accumulate one slice. The moment and the total are always updated, because the memory read dominates."""
    token = tl.program_id(0).to(tl.int64)
    ours, theirs = products + token * width, teacher_products + token * width
    peak, mass, moment = tl.load(peaks + token), tl.load(masses + token), tl.load(moments + token)
    gap, total = tl.load(gaps + token), tl.load(totals + token)
    teacher_peak, teacher_mass = tl.load(teacher_peaks + token), tl.load(teacher_masses + token)
    for start in range(0, width, BLOCK):
        column = start + tl.arange(0, BLOCK)
        is_real = column < width
        logits = _logits(ours + column, is_real, column == barred, inner, outer, CAPS)
        higher = tl.maximum(peak, tl.max(tl.where(is_real, logits, peak), 0))
        shifted, rescale = tl.where(is_real, logits - higher, 0.0), tl.exp(peak - higher)
        terms = tl.where(is_real, tl.exp(shifted), 0.0)
        moment = (moment + (peak - higher) * mass) * rescale + tl.sum(shifted * terms, 0)
        peak, mass = higher, mass * rescale + tl.sum(terms, 0)
        total += tl.sum(tl.where(logits <= _LOWEST, 0.0, logits), 0)
        if TEACHER:
            is_barred = column == teacher_barred
            teacher_logits = _logits(theirs + column, is_real, is_barred, teacher_inner, teacher_outer, TEACHER_CAPS)
            gap = gap * rescale + tl.sum((logits - teacher_logits) * terms, 0)
            teacher_higher = tl.maximum(teacher_peak, tl.max(tl.where(is_real, teacher_logits, teacher_peak), 0))
            teacher_terms = tl.where(is_real, tl.exp(tl.where(is_real, teacher_logits - teacher_higher, 0.0)), 0.0)
            teacher_mass = teacher_mass * tl.exp(teacher_peak - teacher_higher) + tl.sum(teacher_terms, 0)
            teacher_peak = teacher_higher

    target = tl.load(targets + token)
    has_target = (target >= 0) & (target < width)
    tl.store(hits + token, _logits(ours + target, has_target, target == barred, inner, outer, CAPS), mask=has_target)
    tl.store(peaks + token, peak)
    tl.store(masses + token, mass)
    tl.store(moments + token, moment)
    tl.store(totals + token, total)
    if TEACHER:
        hit = _logits(theirs + target, has_target, target == teacher_barred, teacher_inner, teacher_outer, TEACHER_CAPS)
        tl.store(teacher_hits + token, hit, mask=has_target)
        tl.store(teacher_peaks + token, teacher_peak)
        tl.store(teacher_masses + token, teacher_mass)
        tl.store(gaps + token, gap)


@triton.jit(do_not_specialize=["barred", "teacher_barred"])
def _gradient(
    products: tl.tensor, teacher_products: tl.tensor, targets: tl.tensor,
    normalizers: tl.tensor, entropies: tl.tensor, gaps: tl.tensor,
    d_logprobs: tl.tensor, d_entropies: tl.tensor, d_kls: tl.tensor,
    width: tl.tensor, inner: tl.tensor, outer: tl.tensor, teacher_inner: tl.tensor, teacher_outer: tl.tensor,
    barred: tl.tensor, teacher_barred: tl.tensor,
    CAPS: tl.constexpr, TEACHER_CAPS: tl.constexpr, TEACHER: tl.constexpr, ENTROPY: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """Overwrite `products` with their gradient."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    places, is_real = token * width + column, column < width
    logits = _logits(products + places, is_real, column == barred, inner, outer, CAPS)
    is_barred, is_open = logits <= _LOWEST, logits > _LOWEST
    logits = tl.where(is_barred, 0.0, logits)
    logprobs = tl.where(is_real & is_open, logits - tl.load(normalizers + token), 0.0)
    d_logprob = tl.load(d_logprobs + token)
    factor = tl.zeros([BLOCK], tl.float32) - d_logprob
    if TEACHER:
        theirs, is_teacher_barred = teacher_products + places, column == teacher_barred
        teacher_logits = _logits(theirs, is_real, is_teacher_barred, teacher_inner, teacher_outer, TEACHER_CAPS)
        factor += (logits - teacher_logits - tl.load(gaps + token)) * tl.load(d_kls + token)
    if ENTROPY:
        factor -= (logprobs + tl.load(entropies + token)) * tl.load(d_entropies + token)
    result = (tl.exp(logprobs) * factor + tl.where(column == tl.load(targets + token), d_logprob, 0.0)) * inner
    if CAPS:
        result *= outer - logits * logits / outer
    tl.store(products + places, tl.where(is_barred, 0.0, result), mask=is_real)
# fmt: on
