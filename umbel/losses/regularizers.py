"""Terms beside the policy loss: the pull towards a reference, the entropy bonus and the router's balance."""

from collections.abc import Sequence

import torch
from torch import Tensor


def kl_penalty(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """A non-negative per-token estimate of KL(policy ‖ reference).

    Multiply it by the differentiable importance ratio and its gradient is unbiased too.
    """
    gap = ref_logprobs - logprobs
    return gap.expm1() - gap


def entropy_bonus(entropy: Tensor, mask: Tensor, tokens: int) -> Tensor:
    """This micro-batch's part of the mean entropy over a step that has `tokens` unmasked tokens."""
    return torch.where(mask.bool(), entropy, 0.0).sum() / max(tokens, 1)


def adapt_entropy_coef(
    coef: float, entropy: float, target: float, delta: float, bounds: tuple[float, float] = (0.0, 1.0)
) -> float:
    """The next step's coefficient: raised by `delta` while the entropy is not above `target`, else lowered."""
    moved = coef + delta if entropy <= target else coef - delta
    return min(max(moved, bounds[0]), bounds[1])


def router_balance_loss(router_logits: Sequence[Tensor], top_k: int, token_counts: Tensor) -> Tensor:
    """The load-balancing loss of a mixture of experts, from each layer's `[tokens, experts]` logits.

    `token_counts` says how often each token counts: 0 for padding, and for a shared prompt once for each completion.
    """
    probabilities = torch.stack([logits.flatten(0, -2) for logits in router_logits]).float().softmax(-1)
    chosen = torch.zeros_like(probabilities).scatter(-1, probabilities.topk(top_k).indices, 1.0)
    shares = (token_counts.flatten() / token_counts.sum()).unsqueeze(-1)
    load, affinity = ((values.mean(0) * shares).sum(0) for values in (chosen, probabilities))
    return probabilities.size(-1) * (load * affinity).sum()
