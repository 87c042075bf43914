"""Importance-sampling correction for a generation backend whose probabilities differ slightly from the trainer's."""

from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

from umbel.losses.reduction import token_sum

CorrectionMode: TypeAlias = Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"]


def engine_correction(
    old_logprobs: Tensor,
    sampler_logprobs: Tensor,
    mask: Tensor,
    mode: CorrectionMode = "sequence_mask",
    clip_min: float | None = None,
    clip_max: float | None = 3.0,
) -> Tensor:
    """Return the importance-sampling correction π_old / π_sampler.

    The "token" modes return one ratio per token, and 1 for masked tokens. The "sequence" modes return the product over
    each completion, with shape `[samples, 1]`. A ratio outside [`clip_min`, `clip_max`] is clamped in the "truncate"
    modes and set to 0 in the "mask" modes. A token whose sampler log-probability is NaN has a ratio of 1.
    """
    if mode not in get_args(CorrectionMode):
        raise ValueError(f"Unknown mode {mode!r}. Choose from {get_args(CorrectionMode)}.")
    gap = torch.where(mask.bool() & ~sampler_logprobs.isnan(), old_logprobs.detach() - sampler_logprobs, 0.0)
    ratio = (token_sum(gap, mask) if mode.startswith("sequence") else gap).exp()
    bounded = ratio.clamp(clip_min or 0.0, clip_max)
    bounded = bounded if mode.endswith("truncate") else torch.where(bounded == ratio, ratio, 0.0)
    return bounded if mode.startswith("sequence") else torch.where(mask.bool(), bounded, 1.0)
