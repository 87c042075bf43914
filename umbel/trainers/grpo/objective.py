"""From one forward pass to its part of the step's loss."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from umbel import losses
from umbel.scoring import TokenScores
from umbel.trainers.grpo.config import GRPOConfig
from umbel.trainers.grpo.plan import Pack
from umbel.trainers.grpo.reweighting import Reweighter
from umbel.types import MicroBatch, TeacherScores, spread
from umbel.utils.distributed import Ranks
from umbel.utils.metrics import Metrics


def surrogate_loss(batch: MicroBatch, args: GRPOConfig, metrics: Metrics) -> Tensor:
    """The per-token policy loss that `loss_type` names."""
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


class EntropyControl:
    """The weight of the entropy bonus, which may adapt to the entropy of the step before."""

    def __init__(self, args: GRPOConfig, ranks: Ranks) -> None:
        self._args = args
        self._step = Metrics(ranks)
        self.coef = args.entropy_coef
        self.is_low = False

    @property
    def weight(self) -> float:
        return self.coef if self.is_low or not self._args.use_adaptive_entropy else 0.0

    def observe(self, entropy: Tensor, mask: Tensor) -> None:
        if self._args.use_adaptive_entropy:
            self._step.mean("entropy", entropy, mask)

    def end_step(self) -> None:
        args = self._args
        if args.use_adaptive_entropy and (entropy := self._step.flush().get("entropy")) is not None:
            bounds = (args.entropy_coef_min, args.entropy_coef_max)
            self.coef = losses.adapt_entropy_coef(
                self.coef, entropy, args.entropy_target, args.entropy_coef_delta, bounds
            )
            self.is_low = entropy <= args.entropy_target


@dataclass
class Objective:
    """Wraps a per-token loss in the masks, the regularisers and the step's weights, none of which it can disturb."""

    args: GRPOConfig
    token_loss: Callable[[MicroBatch], Tensor]
    metrics: Metrics
    entropy: EntropyControl
    router_coef: float

    def __call__(self, pack: Pack, scores: TokenScores) -> Tensor:
        batch = self._micro_batch(pack, scores)
        weights, uses = (self._column(pack, name, batch.mask.device) for name in ("weight", "uses"))
        loss = (torch.where(batch.mask, self._regularized(batch), 0.0) * weights).sum()

        kept = batch.mask.any(-1, keepdim=True) * uses
        self.metrics.ratio("samples/kept_ratio", kept.sum(), 0)
        self.metrics.mean("entropy", batch.entropy, batch.mask)
        if torch.is_grad_enabled():  # evaluation must not steer the coefficient
            self.entropy.observe(batch.entropy, batch.high_entropy)
        if self.entropy.weight:
            bonus = losses.entropy_bonus(batch.entropy * uses, batch.high_entropy, pack.entropy_tokens)
            loss = loss - self.entropy.weight * bonus
        if scores.router_loss is not None:
            self.metrics.mean("aux_loss", scores.router_loss)
            loss = loss + self.router_coef * scores.router_loss * kept.sum() / pack.step_samples
        return loss

    def _regularized(self, batch: MicroBatch) -> Tensor:
        args = self.args
        loss = self.token_loss(batch)
        if not isinstance(loss, Tensor) or loss.shape != batch.mask.shape:
            found = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"a {type(loss).__name__}"
            raise ValueError(
                f"`token_loss` returned {found}. Return one loss for each token, as {list(batch.mask.shape)}, and "
                "leave the averaging to the trainer."
            )
        keep = batch.high_entropy
        if args.off_policy_mask_threshold is not None:
            keep = keep & losses.off_policy_mask(
                batch.logprobs, batch.sampler_logprobs, batch.advantages, batch.mask, args.off_policy_mask_threshold
            )
        loss = torch.where(keep, loss, 0.0)
        if batch.engine_correction is not None and args.loss_type != "vespo":
            loss = loss * batch.engine_correction
        if args.beta and batch.ref_logprobs is not None:
            kl = losses.kl_penalty(batch.logprobs, batch.ref_logprobs)
            if args.use_bias_correction_kl:
                kl = kl * losses.importance_ratio(batch.logprobs, batch.old_logprobs, batch.mask)
            self.metrics.mean("kl", kl, batch.mask)
            loss = loss + args.beta * kl
        return loss

    def _micro_batch(self, pack: Pack, scores: TokenScores) -> MicroBatch:
        samples, entries, device = pack.samples, pack.entries, scores.logprobs.device

        def table(values: list[Any], fallback: Tensor | None = None) -> Tensor:
            """Where a sample has no value, the result is `fallback`."""
            laid_out = spread(samples, [math.nan if value is None else value for value in values], device)
            return laid_out if fallback is None else torch.where(laid_out.isnan(), fallback, laid_out)

        mask = table([sample.loss_mask for sample in samples]).bool()
        advantages = table([entry.advantage for entry in entries])
        if pack.reweigh:
            shifts = Reweighter(self.args, self.metrics).shifts(pack.reweigh, samples, scores.logprobs)
            advantages = torch.where(mask, advantages + shifts.unsqueeze(-1), 0.0)
            if self.args.gradient_filtering:  # too late to save their cost, but the update must not depend on the cut
                mask = mask & (advantages.abs() > self.args.gradient_filtering_threshold).any(-1, keepdim=True)

        old = table([e.sample.old_logprobs if e.stale else None for e in entries], scores.logprobs.detach())
        reported = table([sample.completion.logprobs for sample in samples])
        correction = None
        if self.args.corrects_engine:
            at_sampling = table([sample.old_logprobs for sample in samples], scores.logprobs.detach())
            correction = self._engine_correction(at_sampling, reported, mask)
        has_reference = samples[0].ref_logprobs is not None

        def masked(values: Tensor) -> Tensor:
            return torch.where(mask, values, 0.0)

        return MicroBatch(
            samples=samples,
            mask=mask,
            logprobs=masked(scores.logprobs),
            entropy=masked(scores.entropy),
            advantages=masked(advantages),
            old_logprobs=masked(old),
            sampler_logprobs=masked(torch.where(reported.isnan(), old, reported)),
            ref_logprobs=masked(table([sample.ref_logprobs for sample in samples])) if has_reference else None,
            high_entropy=mask & table([entry.high_entropy for entry in entries]).bool(),
            engine_correction=correction,
            teacher=TeacherScores(*map(masked, scores.further)) if scores.further else None,
        )

    def _engine_correction(self, trainer: Tensor, engine: Tensor, mask: Tensor) -> Tensor:
        args, metrics, mode = self.args, self.metrics, self.args.vllm_importance_sampling_mode
        bounds = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
        correction = losses.engine_correction(trainer, engine, mask, mode, *bounds)

        known, difference = mask & ~engine.isnan(), (trainer - engine).abs()
        metrics.mean("sampling/sampling_logp_difference/mean", difference, known)
        metrics.extreme("sampling/sampling_logp_difference/max", "max", difference, known)
        units = mask.any(-1, keepdim=True) if mode.startswith("sequence") else mask
        metrics.mean("sampling/importance_sampling_ratio/mean", correction, units)
        metrics.extreme("sampling/importance_sampling_ratio/min", "min", correction, units)
        metrics.extreme("sampling/importance_sampling_ratio/max", "max", correction, units)
        metrics.effective_share("sampling/importance_sampling_ratio/ess", correction, units)
        return correction

    @staticmethod
    def _column(pack: Pack, name: str, device: torch.device) -> Tensor:
        return torch.tensor([[getattr(entry, name)] for entry in pack.entries]).to(device, non_blocking=True)
