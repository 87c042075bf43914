"""Correcting for an engine whose probabilities differ a little from the trainer's at the same weights."""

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
    """π_old / π_sampler for each token, or multiplied over each completion as `[samples, 1]`.

    Outside [`clip_min`, `clip_max`] it is truncated or set to 0, as `mode` says. A sampler's NaN counts as no gap,
    and masked tokens get 1.
    """
    if mode not in get_args(CorrectionMode):
        raise ValueError(f"Unknown mode {mode!r}. Choose from {get_args(CorrectionMode)}.")
    gap = torch.where(mask.bool() & ~sampler_logprobs.isnan(), old_logprobs.detach() - sampler_logprobs, 0.0)
    ratio = (token_sum(gap, mask) if mode.startswith("sequence") else gap).exp()
    bounded = ratio.clamp(clip_min or 0.0, clip_max)
    bounded = bounded if mode.endswith("truncate") else torch.where(bounded == ratio, ratio, 0.0)
    return bounded if mode.startswith("sequence") else torch.where(mask.bool(), bounded, 1.0)
