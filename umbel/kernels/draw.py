"""Drawing tokens by the inverse of the cumulative distribution, so that a uniform number decides each one."""

import torch
import torch.nn.functional as F
from torch import Tensor

_BIN = 512


def draw(logits: Tensor, uniform: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """A token for each row, and its log-probability. `uniform` lies in (0, 1].

    It picks a bin and then a token in it, since one cumulative sum over a whole vocabulary is slow on a GPU.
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
    """The entry at which the running sum reaches `point`, and how far into that entry it does.

    However the sum rounds, an entry of weight 0 is not chosen. NaN gives the last entry, and is reported later.
    """
    ends = weights.cumsum(-1)
    eligible = torch.where(weights > 0, ends, -1.0)
    reaches = eligible >= point.clamp(min=0).minimum(eligible.amax(-1, keepdim=True))
    last = weights.size(1) - 1
    index = torch.where(reaches, torch.arange(last + 1, device=weights.device), last).amin(-1, keepdim=True)
    return index, point - (ends - weights).gather(1, index)
