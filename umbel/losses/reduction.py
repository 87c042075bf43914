"""Loss reductions as per-token weights. A step's loss is Σ weight × token loss for any split into micro-batches."""

from typing import Literal, TypeAlias, get_args

import torch
from torch import Tensor

LossType: TypeAlias = Literal["dapo", "grpo", "dr_grpo", "bnpo", "luspo", "cispo", "sapo", "vespo"]


def loss_weights(lengths: Tensor, loss_type: LossType, max_completion_length: int | None = None) -> Tensor:
    """Return the weight of each completion's tokens, given the unmasked token counts of a whole optimizer step.

    `lengths` and the result have shape `[nominal micro-batches, completions]`. Only `bnpo` depends on how the
    completions are divided into rows.
    """
    lengths = lengths.double()
    completions = lengths.numel()
    match loss_type:
        case "dapo" | "cispo" | "vespo":
            denominator = lengths.sum()
        case "grpo" | "sapo":
            denominator = completions * lengths
        case "bnpo":
            denominator = len(lengths) * lengths.sum(-1, keepdim=True)
        case "luspo":
            denominator = lengths.new_tensor(completions)
        case "dr_grpo":
            if max_completion_length is None:
                raise ValueError("The 'dr_grpo' loss divides by `max_completion_length`. Give it a value.")
            denominator = lengths.new_tensor(completions * max_completion_length)
        case _:
            raise ValueError(f"Unknown loss type {loss_type!r}. Choose from {get_args(LossType)}.")
    return torch.where(lengths > 0, denominator.reciprocal(), 0.0).float()


def token_sum(values: Tensor, mask: Tensor) -> Tensor:
    """Sum over each completion's unmasked tokens. The result has shape `[samples, 1]`."""
    return torch.where(mask.bool(), values, 0.0).sum(-1, keepdim=True)


def token_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Average over each completion's unmasked tokens. The result is `[samples, 1]`, and 0 if all tokens are masked."""
    return token_sum(values, mask) / mask.sum(-1, keepdim=True).clamp(min=1)
