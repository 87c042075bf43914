"""The trainers' math as pure functions on tensors. No function needs a trainer, a config or a process group."""

from umbel.losses.advantages import group_advantages, leave_one_out_advantages, normalized_sum_advantages, total_rewards
from umbel.losses.correction import engine_correction
from umbel.losses.distillation import chunked_divergence, chunked_reverse_kl, discounted_returns
from umbel.losses.dpo import DPOLoss
from umbel.losses.head import Head, HeadScores, LogitTransform, chunked_logprobs
from umbel.losses.importance import importance_ratio, importance_weighted_advantages, log_importance_weights
from umbel.losses.kto import FusedLinearKTOLoss
from umbel.losses.masks import off_policy_mask, top_entropy_mask
from umbel.losses.reduction import loss_weights, token_mean, token_sum
from umbel.losses.regularizers import adapt_entropy_coef, entropy_bonus, kl_penalty, router_balance_loss
from umbel.losses.surrogates import cispo_surrogate, clipped_surrogate, sapo_surrogate, vespo_surrogate

__all__ = [
    "DPOLoss",
    "FusedLinearKTOLoss",
    "Head",
    "HeadScores",
    "LogitTransform",
    "adapt_entropy_coef",
    "chunked_divergence",
    "chunked_logprobs",
    "chunked_reverse_kl",
    "cispo_surrogate",
    "clipped_surrogate",
    "discounted_returns",
    "engine_correction",
    "entropy_bonus",
    "group_advantages",
    "importance_ratio",
    "importance_weighted_advantages",
    "kl_penalty",
    "leave_one_out_advantages",
    "log_importance_weights",
    "loss_weights",
    "normalized_sum_advantages",
    "off_policy_mask",
    "router_balance_loss",
    "sapo_surrogate",
    "token_mean",
    "token_sum",
    "top_entropy_mask",
    "total_rewards",
    "vespo_surrogate",
]
