"""The per-token policy loss that `loss_type` names, and what is logged about its clipping."""

from torch import Tensor

from umbel import losses
from umbel.trainers.grpo.config import GRPOConfig
from umbel.types import MicroBatch
from umbel.utils.metrics import Metrics


def surrogate_loss(batch: MicroBatch, args: GRPOConfig, metrics: Metrics) -> Tensor:
    advantages, logprobs, mask = batch.advantages, batch.logprobs, batch.mask
    if args.loss_type == "vespo":
        log_weight = losses.token_sum(logprobs - batch.old_logprobs, mask)
        if batch.engine_correction is not None:
            log_weight = log_weight + batch.engine_correction.log().sum(-1, keepdim=True)
        positive, negative = (args.vespo_k_pos, args.vespo_lambda_pos), (args.vespo_k_neg, args.vespo_lambda_neg)
        return losses.vespo_surrogate(log_weight, advantages, logprobs, positive, negative)

    ratio = losses.importance_ratio(logprobs, batch.old_logprobs, mask, args.importance_sampling_level)
    if args.loss_type == "sapo":
        return losses.sapo_surrogate(ratio, advantages, args.sapo_temperature_pos, args.sapo_temperature_neg)
    # Clipping is counted in the ratio's own unit: tokens, or whole completions.
    has_tokens = mask.any(-1, keepdim=True)
    units = mask if args.importance_sampling_level == "token" else mask & (mask.cumsum(-1) == 1)
    if args.loss_type == "cispo":
        cap = 5.0 if args.epsilon_high is None else args.epsilon_high
        metrics.mean("cispo_clip_ratio", (ratio > cap) & (advantages > 0), units)
        return losses.cispo_surrogate(ratio, advantages, logprobs, cap)

    epsilon_high = args.epsilon if args.epsilon_high is None else args.epsilon_high
    low, high = (ratio < 1 - args.epsilon) & (advantages < 0), (ratio > 1 + epsilon_high) & (advantages > 0)
    for name, clipped in (("low", low), ("high", high), ("region", low | high)):
        metrics.mean(f"clip_ratio/{name}_mean", clipped, units)
    metrics.extreme("clip_ratio/low_min", "min", losses.token_mean(low.float(), mask), has_tokens)
    metrics.extreme("clip_ratio/high_max", "max", losses.token_mean(high.float(), mask), has_tokens)
    return losses.clipped_surrogate(ratio, advantages, args.epsilon, epsilon_high, args.delta)
