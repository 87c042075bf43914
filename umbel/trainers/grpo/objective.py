"""Computing one pack's part of a GRPO step's loss from its scores."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor

from umbel import losses
from umbel.learning.pack import Scores, masked
from umbel.trainers.grpo.config import GRPOConfig
from umbel.trainers.grpo.entropy import EntropyControl
from umbel.trainers.grpo.plan import Entry, StepPlan
from umbel.types import MicroBatch, Sample, TeacherScores, spread, spread_over
from umbel.utils.metrics import Metrics


@dataclass
class Objective:
    """The loss of a pack.

    It applies the masks, the regularizers and the step's token weights around `token_loss`, so that an override of that
    hook cannot break them.
    """

    args: GRPOConfig
    plan: StepPlan
    token_loss: Callable[[MicroBatch], Tensor]
    metrics: Metrics
    entropy: EntropyControl
    router_term: Callable[[Scores], Tensor | float]

    def __call__(self, samples: list[Sample], scores: Scores) -> Tensor:
        entries = [self.plan.entries[sample] for sample in samples]
        batch = self._micro_batch(samples, entries, scores)
        columns = torch.tensor([(entry.weight, entry.uses) for entry in entries])
        weights, uses = columns.to(batch.mask.device, non_blocking=True).split(1, dim=1)
        loss = (torch.where(batch.mask, self._regularized(batch), 0.0) * weights).sum()

        kept = batch.mask.any(-1, keepdim=True) * uses
        self.metrics.ratio("samples/kept_ratio", kept.sum(), 0)
        self.metrics.mean("entropy", batch.entropy, batch.mask)
        if torch.is_grad_enabled():  # An evaluation must not change the coefficient.
            self.entropy.observe(samples, batch.entropy, batch.high_entropy)
        if self.args.entropy_coef or self.args.use_adaptive_entropy:
            self.metrics.ratio("policy_loss", loss.detach(), 0)
        if self.entropy.weight:
            bonus = losses.entropy_bonus(batch.entropy * uses, batch.high_entropy, self.plan.entropy_tokens)
            loss = loss - self.entropy.weight * bonus
        if scores.router_loss is not None:
            loss = loss + self.router_term(scores) * kept.sum() / self.plan.step_samples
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
        if args.kl_loss_weight and batch.ref_logprobs is not None:
            kl = losses.kl_penalty(batch.logprobs, batch.ref_logprobs)
            if args.use_bias_correction_kl:
                kl = kl * losses.importance_ratio(batch.logprobs, batch.old_logprobs, batch.mask)
            self.metrics.mean("kl", kl, batch.mask)
            loss = loss + args.kl_loss_weight * kl
        return loss

    def _micro_batch(self, samples: list[Sample], entries: list[Entry], scores: Scores) -> MicroBatch:
        table = partial(spread, samples, device=scores.mask.device)
        mask = scores.mask & table([entry.is_trained for entry in entries]).bool()
        advantages = table([entry.info.held.advantage + entry.shift for entry in entries])

        current = scores.logprobs.detach()
        old = spread_over(samples, [each.info.held.old_logprobs if each.stale else None for each in entries], current)
        reported = table([sample.completion.logprob_array for sample in samples])
        correction = None
        if self.args.corrects_engine:
            at_sampling = spread_over(samples, [sample.old_logprobs for sample in samples], current)
            correction = self._sampler_correction(at_sampling, reported, mask)
        references = [sample.ref_logprobs for sample in samples]
        unit_sizes = (len(list(unit)) for _, unit in groupby(entries, key=lambda entry: entry.unit[0]))
        assert scores.entropy is not None
        return MicroBatch(
            samples=samples,
            mask=mask,
            logprobs=masked(scores.logprobs, mask),
            entropy=masked(scores.entropy, mask),
            advantages=masked(advantages, mask),
            old_logprobs=masked(old, mask),
            sampler_logprobs=masked(torch.where(reported.isnan(), old, reported), mask),
            ref_logprobs=None if references[0] is None else masked(table(references), mask),
            high_entropy=mask & table([entry.high_entropy for entry in entries]).bool(),
            engine_correction=correction,
            teacher=scores.teacher and TeacherScores(*(masked(each, mask) for each in scores.teacher)),
            hidden_states=None if scores.hidden_states is None else masked(scores.hidden_states, mask),
            heads={name: masked(values, mask) for name, values in scores.heads.items()},
            units=[slice(*ends) for ends in pairwise(accumulate(unit_sizes, initial=0))],
            divergence=None if scores.divergence is None else masked(scores.divergence, mask),
            top_logprobs=None if scores.top_logprobs is None else masked(scores.top_logprobs, mask),
        )

    def _sampler_correction(self, trainer: Tensor, sampler: Tensor, mask: Tensor) -> Tensor:
        args, metrics = self.args, self.metrics
        mode = args.vllm_importance_sampling_mode or args.usual_correction
        bounds = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
        correction = losses.engine_correction(trainer, sampler, mask, mode, *bounds)

        known, difference = mask & ~sampler.isnan(), (trainer - sampler).abs()
        metrics.mean("sampling/sampling_logp_difference/mean", difference, known)
        metrics.extreme("sampling/sampling_logp_difference/max", "max", difference, known)
        units = mask.any(-1, keepdim=True) if mode.startswith("sequence") else mask
        metrics.mean("sampling/importance_sampling_ratio/mean", correction, units)
        metrics.extreme("sampling/importance_sampling_ratio/min", "min", correction, units)
        metrics.extreme("sampling/importance_sampling_ratio/max", "max", correction, units)
        metrics.effective_share("sampling/importance_sampling_ratio/ess", correction, units)
        return correction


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
    # Clipping is counted at the level of the importance ratio: per token, or per completion.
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
