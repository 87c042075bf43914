"""Inverse-CDF sampling, in which one uniform random number determines each token."""

import torch
import torch.nn.functional as F
from torch import Tensor

_BIN = 512


def draw(logits: Tensor, uniform: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Sample one token per row, and return the tokens and their log-probabilities. `uniform` must be in (0, 1].

    The function first picks a bin of the vocabulary and then a token within that bin, because a cumulative sum over the
    whole vocabulary is slow on a GPU.
    """
    bins = F.pad(logits, (0, -logits.size(1) % _BIN), value=-torch.inf).unflatten(1, (-1, _BIN))
    masses = (bins.float() / temperature).logsumexp(-1)
    total = masses.logsumexp(-1, keepdim=True)
    shares = (masses - total).exp()
    chosen, rest = _pick(shares, uniform[:, None] * shares.sum(-1, keepdim=True))
    logprobs = bins.gather(1, chosen[..., None].expand(-1, 1, _BIN))[:, 0].float() / temperature - total
    column, _ = _pick(logprobs.exp(), rest)
    return (chosen * _BIN + column)[:, 0].clamp(max=logits.size(1) - 1), logprobs.gather(1, column)[:, 0]


def logprobs_of(logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).log_softmax(-1).gather(1, tokens[:, None])[:, 0]


def _pick(weights: Tensor, point: Tensor) -> tuple[Tensor, Tensor]:
    """Return the index at which the cumulative sum reaches `point`, and the offset of `point` within that entry.

    An entry of weight 0 is never chosen, regardless of rounding. NaN selects the last entry, and is reported later.
    """
    ends = weights.cumsum(-1)
    eligible = torch.where(weights > 0, ends, -1.0)
    reaches = eligible >= point.clamp(min=0).minimum(eligible.amax(-1, keepdim=True))
    last = weights.size(1) - 1
    index = torch.where(reaches, torch.arange(last + 1, device=weights.device), last).amin(-1, keepdim=True)
    return index, point - (ends - weights).gather(1, index)
