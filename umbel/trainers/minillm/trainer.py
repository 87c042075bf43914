"""MiniLLM (arXiv 2306.08543): the student samples, and learns to lower its reverse KL from a teacher."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TrainerCallback

from umbel.losses import discounted_returns
from umbel.modeling.fast_paths import FastPaths
from umbel.modeling.traits import context_length
from umbel.scoring import TokenScores
from umbel.scoring.readers import logprobs_alone
from umbel.trainers.base.passes import pairs_of
from umbel.trainers.base.policy import require_apart
from umbel.trainers.base.state import Progress
from umbel.trainers.base.teacher import Teacher
from umbel.trainers.evaluation import RolloutPrediction
from umbel.trainers.grpo.trainer import GRPOTrainer
from umbel.trainers.minillm.config import MiniLLMConfig
from umbel.trainers.minillm.pretraining import TextFeed, TextPack
from umbel.trainers.rollout.rewards import RewardSource
from umbel.types import Completion, MicroBatch, Prompt, Sample, spread
from umbel.utils.models import base_model

_SAMPLING_LOGQ = "minillm/sampling_logq"


class MiniLLMTrainer(GRPOTrainer):
    """On-policy distillation. It takes `GRPOTrainer`'s arguments and hooks, and `token_loss` also sees the teacher.

    Args:
        teacher_model: A causal language model with the student's tokenizer, or its name or folder.
        reward_funcs: Optional. Their advantage adds to the teacher's.
        teacher_processing_class: The teacher's tokenizer, to check. By default, the one stored with it, if any.
        pretrain_dataset: Plain texts for a language-modelling loss: strings, or rows with a `text`.
    """

    args: MiniLLMConfig
    _method = "MiniLLM"

    def __init__(
        self,
        model: str | Path | nn.Module,
        teacher_model: str | Path | nn.Module,
        reward_funcs: RewardSource | Sequence[RewardSource] | None = None,
        args: MiniLLMConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        reward_processing_classes: PreTrainedTokenizerBase | Sequence[PreTrainedTokenizerBase | None] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, torch.optim.lr_scheduler.LRScheduler | None] = (None, None),
        peft_config: Any = None,
        rollout_func: Callable[[list[Any], GRPOTrainer], Mapping[str, Any]] | None = None,
        *,
        quantization_config: Any = None,
        ref_model: str | Path | nn.Module | None = None,
        compute_metrics: Callable[[RolloutPrediction], dict[str, float]] | None = None,
        teacher_processing_class: PreTrainedTokenizerBase | None = None,
        pretrain_dataset: Any = None,
    ) -> None:
        args = MiniLLMConfig.given(args)
        require_apart(model, teacher_model, "teacher_model")
        has_rewards = bool(reward_funcs) or type(self).compute_rewards is not MiniLLMTrainer.compute_rewards
        args.require_inputs(has_rewards, pretrain_dataset is not None, rollout_func is not None)
        super().__init__(
            model,
            reward_funcs,
            args,
            train_dataset,
            eval_dataset,
            processing_class,
            reward_processing_classes,
            callbacks,
            optimizers,
            quantization_config,
            peft_config,
            rollout_func=rollout_func,
            ref_model=ref_model,
            compute_metrics=compute_metrics,
        )
        self._teacher = Teacher(
            teacher_model, self._scorer, self._tokenizer, teacher_processing_class, self._passes, self._parallelism
        )
        self._scorer.packer = self._scorer.packer.combined_with(self._teacher.packer)
        self._fit_context_of(self.teacher_model)
        if args.teacher_mixed_alpha:
            self._sampler.mix_in(self._teacher.sampled_from, args.teacher_mixed_alpha)
        context = context_length(base_model(self.model))
        self._texts = None if pretrain_dataset is None else TextFeed(pretrain_dataset, self._tokenizer, args, context)

    @property
    def teacher_model(self) -> nn.Module:
        return self._teacher.model

    @property
    def fast_paths(self) -> FastPaths:
        return FastPaths(super().fast_paths | self._teacher.fast_paths.of("teacher"))

    def generate(self, prompts: list[Prompt]) -> list[Sample]:
        """A padded head may draw an id that the teacher lacks. The completion then ends before it."""
        return [_cut_at_unknown(sample, self._teacher.vocabulary) for sample in super().generate(prompts)]

    def token_loss(self, batch: MicroBatch) -> Tensor:
        args, teacher = self.args, batch.teacher
        assert teacher is not None
        self.log_metric("minillm/reverse_kl", teacher.reverse_kl, batch.mask)

        advantages = batch.advantages
        if args.rkl_advantage:
            rewards = teacher.logprobs - self._student_logq(batch, teacher.student_logprobs)
            advantages = advantages + discounted_returns(
                rewards, batch.mask, args.gamma, args.length_normalization, skip_own=args.single_step_decomposition
            )
        loss = super().token_loss(replace(batch, advantages=advantages))
        if args.single_step_decomposition:
            # The trainer applies the engine correction around this method, except under 'vespo'.
            correction = batch.engine_correction if args.loss_type == "vespo" else None
            loss = loss + teacher.reverse_kl * (1 if correction is None else correction)
        if args.teacher_mixed_alpha and not self.is_evaluating:
            # The sampler's are the mixture's. Only rounding can take the ratio past its bound.
            weight = (batch.old_logprobs - batch.sampler_logprobs).exp()
            loss = loss * weight.clamp(max=1 / (1 - args.teacher_mixed_alpha))
        return loss

    def _student_logq(self, batch: MicroBatch, current: Tensor) -> Tensor:
        if self.args.on_policy_logq:
            return current
        if self._teacher.sees_policy:
            return batch.old_logprobs
        version = self.state.global_step
        recorded = [torch.nan if s.policy_version == version else s.extras[_SAMPLING_LOGQ] for s in batch.samples]
        table = spread(batch.samples, recorded, current.device)
        return torch.where(table.isnan(), current, table)

    # The seams that add the teacher's pass, and the plain texts

    def _plan_step(self, tickets: int) -> list[Any]:
        args, packs = self.args, super()._plan_step(tickets)
        if args.rkl_advantage and not args.on_policy_logq and not self._teacher.sees_policy:
            waiting = [s for slot in self._schedule.upcoming() for s in slot.samples if _SAMPLING_LOGQ not in s.extras]
            scored = self._passes.score(self._scorer, waiting, args.per_device_train_batch_size, self._teacher.view)
            for sample, scores in scored.items():
                sample.extras[_SAMPLING_LOGQ] = scores.logprobs
        return [
            *packs,
            *(self._texts.plan(self._passes, self._scorer, tickets * args.slot_size) if self._texts else ()),
        ]

    def _score_pack(self, model: nn.Module, pack: Any) -> TokenScores:
        pairs = pairs_of(pack.samples)
        if isinstance(pack, TextPack):
            return self._scorer.at(1.0).score(pairs, model, read=logprobs_alone)
        return self._scorer.score(pairs, model, self._balances_router(pack), self._teacher.reader(pairs))

    def _scores_to_loss(self, pack: Any, scores: TokenScores) -> Tensor:
        if not isinstance(pack, TextPack):
            return super()._scores_to_loss(pack, scores)
        total = -scores.logprobs.sum()
        self._metrics.ratio("minillm/pretrain_loss", total.detach(), sum(len(s.completion.ids) for s in pack.samples))
        return total * pack.weight

    def _progress(self, blank: Progress) -> Progress:
        return replace(super()._progress(blank), extra={"texts": self._texts.position} if self._texts else {})

    def _resume(self, progress: Progress | None) -> None:
        super()._resume(progress)
        if self._texts:
            self._texts.go_to(*(progress.extra if progress else {}).get("texts", (0, 0)))


def _cut_at_unknown(sample: Sample, vocabulary: int) -> Sample:
    ids, logprobs = sample.completion.ids, sample.completion.logprobs
    if (end := next((place for place, token in enumerate(ids) if token >= vocabulary), None)) is None:
        return sample
    completion = Completion(ids[:end], finished=False, logprobs=logprobs and logprobs[:end])
    return replace(sample, completion=completion, loss_mask=sample.loss_mask[:end])
