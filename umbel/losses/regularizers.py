"""Terms that are added to the policy loss: the KL penalty, the entropy bonus and the router's load-balancing loss."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def kl_penalty(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """Return a non-negative per-token estimate of KL(policy ‖ reference).

    If you multiply the estimate by the differentiable importance ratio, its gradient is also unbiased.
    """
    gap = ref_logprobs - logprobs
    return gap.expm1() - gap


def entropy_bonus(entropy: Tensor, mask: Tensor, tokens: int) -> Tensor:
    """Return this micro-batch's contribution to the mean entropy of a step that has `tokens` unmasked tokens."""
    return torch.where(mask.bool(), entropy, 0.0).sum() / max(tokens, 1)


def adapt_entropy_coef(
    coef: float, entropy: float, target: float, delta: float, bounds: tuple[float, float] = (0.0, 1.0)
) -> float:
    """Return the next step's entropy coefficient, clamped to `bounds`.

    The coefficient rises by `delta` if `entropy` is at most `target`, and otherwise falls by `delta`.
    """
    moved = coef + delta if entropy <= target else coef - delta
    return min(max(moved, bounds[0]), bounds[1])


def router_balance_loss(
    router_logits: Sequence[Tensor],
    top_k: int,
    token_counts: Tensor,
    total: Callable[[Tensor], Tensor] = lambda each: each,
) -> Tensor:
    """Compute the load-balancing loss of a mixture of experts from each layer's `[tokens, experts]` router logits.

    `token_counts` gives the number of times that each token counts. Padding counts 0 times, and a token of a shared
    prompt counts once per completion. If the tokens are spread over several ranks, `total` sums a tensor over them.
    """
    probabilities = torch.stack([logits.flatten(0, -2) for logits in router_logits]).float().softmax(-1)
    chosen = torch.zeros_like(probabilities).scatter(-1, probabilities.topk(top_k).indices, 1.0)
    shares = (token_counts.flatten() / total(token_counts.sum())).unsqueeze(-1)
    load, affinity = total(torch.stack([(values.mean(0) * shares).sum(0) for values in (chosen, probabilities)]))
    return probabilities.size(-1) * (load * affinity).sum()
