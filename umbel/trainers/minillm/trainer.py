"""MiniLLM (arXiv 2306.08543), in which the student samples and learns to lower its reverse KL from a teacher."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TrainerCallback

from umbel.learning.pack import Pack
from umbel.learning.teacher import TeacherSource, check_teacher_ids, teachers_by_id
from umbel.losses import discounted_returns
from umbel.rollouts.rewards import RewardSource
from umbel.trainers.base.overrides import is_replaced
from umbel.trainers.base.search import ModelInit, takes_model_init
from umbel.trainers.evaluation import RolloutPrediction
from umbel.trainers.grpo.trainer import GRPOTrainer
from umbel.trainers.minillm.config import MiniLLMConfig
from umbel.trainers.minillm.pretraining import Texts, check_texts
from umbel.trainers.rollout.source import StepSamples
from umbel.types import MicroBatch, Prompt, Sample, spread_over
from umbel.utils.models import vocabulary_size

_SAMPLING_LOGQ = "minillm/sampling_logq"


class MiniLLMTrainer(GRPOTrainer):
    """The trainer for on-policy distillation with MiniLLM.

    It takes the arguments and hooks of `GRPOTrainer`. The batch that `token_loss` gets also holds the teacher's scores.

    Args:
        teacher_model: A causal language model with the student's tokenizer, or its name or folder. It may also be a
            dict of teachers, from which each row's `teacher_id` picks one.
        reward_funcs: Optional reward functions, whose advantage is added to the advantage from the teacher.
        teacher_processing_class: The teacher's tokenizer, which is only compared with the student's. Defaults to the
            one stored with the teacher, if any.
        pretrain_dataset: Plain texts for an extra language-modeling loss, as strings or as rows with a `text`.
    """

    args: MiniLLMConfig
    algorithm = "MiniLLM"
    config_class: ClassVar[type[MiniLLMConfig]] = MiniLLMConfig
    reads = ("teacher",)
    changes_samples = True

    @takes_model_init
    def __init__(
        self,
        model: str | Path | nn.Module | None = None,
        teacher_model: TeacherSource | None = None,
        reward_funcs: RewardSource | Sequence[RewardSource] | None = None,
        args: MiniLLMConfig | None = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        reward_processing_classes: PreTrainedTokenizerBase | Sequence[PreTrainedTokenizerBase | None] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, torch.optim.lr_scheduler.LRScheduler | None] = (None, None),
        peft_config: Any = None,
        rollout_func: Callable[..., Mapping[str, Any]] | None = None,
        *,
        quantization_config: Any = None,
        ref_model: str | Path | nn.Module | None = None,
        compute_metrics: Callable[[RolloutPrediction], dict[str, float]] | None = None,
        teacher_processing_class: PreTrainedTokenizerBase | None = None,
        pretrain_dataset: Any = None,
        heads: Mapping[str, nn.Module] | None = None,
        tools: Any = None,
        environment_factory: Any = None,
        harness: Callable[..., Any] | None = None,
        model_init: ModelInit | None = None,
    ) -> None:
        args = self.config_class.given(args)
        if teacher_model is None and not args.privileged_column:
            raise ValueError("There is no teacher to learn from. Pass `teacher_model`, or use `GRPOTrainer`.")
        if isinstance(teacher_model, Mapping) and args.teacher_mixed_alpha:
            raise ValueError("`teacher_mixed_alpha` mixes in one teacher for all rows. Set it to 0, or pass only one.")
        check_texts(pretrain_dataset)
        others = pretrain_dataset is not None, rollout_func is not None
        # An agent's own rewards are known only after the agent has been built.
        if not (is_agent := bool(tools) or environment_factory is not None or harness is not None):
            self._require_inputs(args, bool(reward_funcs), *others)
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
            teacher_model=teacher_model,
            teacher_processing_class=teacher_processing_class,
            heads=heads,
            tools=tools,
            environment_factory=environment_factory,
            harness=harness,
        )
        if is_agent:
            self._require_inputs(args, bool(self.reward_func_names), *others)
        self._shared_ids = min(map(vocabulary_size, teachers_by_id(self.teacher_model).values()))
        self._texts = None if pretrain_dataset is None else Texts(pretrain_dataset, self)

    def generate(self, prompts: list[Prompt]) -> list[Sample]:
        """Sample as `GRPOTrainer` does, but end each completion before the first token id that the teacher lacks.

        A student can sample such an id if its vocabulary is padded to a larger size than the teacher's.
        """
        if isinstance(self.teacher_model, Mapping):  # The rows of a stream could not be checked earlier.
            check_teacher_ids(self.teacher_model, [prompt.row for prompt in prompts])
        return [_truncate_at_unknown(sample, self._shared_ids) for sample in super().generate(prompts)]

    def before_reuse(self, samples: list[Sample]) -> None:
        args = self.args
        if args.rkl_advantage and not args.on_policy_logq and not self._compares_as_sampled():
            scored = self.score(samples, temperature=args.kd_temperature, vocabulary=self._shared_ids)
            for sample, scores in zip(samples, scored, strict=True):
                sample.extras[_SAMPLING_LOGQ] = scores.logprobs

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
            # The trainer applies the importance-sampling correction to this method's result, except under "vespo".
            correction = batch.engine_correction if args.loss_type == "vespo" else None
            loss = loss + teacher.reverse_kl * (1 if correction is None else correction)
        if args.teacher_mixed_alpha and not self.is_evaluating:
            # `sampler_logprobs` come from the student-teacher mixture. Only rounding can exceed the ratio's bound.
            weight = (batch.old_logprobs - batch.sampler_logprobs).exp()
            loss = loss * weight.clamp(max=1 / (1 - args.teacher_mixed_alpha))
        return loss

    def plan_step(self, data: StepSamples) -> list[Pack]:
        packs = super().plan_step(data)
        if self._texts and not self.is_evaluating:
            packs += self._texts.packs(len(data.batches) * self.args.per_device_train_batch_size)
        return packs

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | ({"texts": self._texts.source.state_dict()} if self._texts else {})

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        if self._texts:
            self._texts.source.load_state_dict(state.get("texts", {}))

    def _require_inputs(self, args: MiniLLMConfig, has_functions: bool, has_texts: bool, has_rollouts: bool) -> None:
        has_rewards = has_functions or is_replaced(self, "compute_rewards")
        args.require_inputs(has_rewards, has_texts, has_rollouts)
        has_own_baseline = is_replaced(self, "compute_advantages")
        if has_rewards and args.learns_from_rewards and args.num_generations == 1 and not has_own_baseline:
            raise ValueError("A reward's advantage compares completions of one prompt. Set `num_generations` above 1.")

    def _student_logq(self, batch: MicroBatch, current: Tensor) -> Tensor:
        if self.args.on_policy_logq:
            return current
        if self._compares_as_sampled():
            return batch.old_logprobs
        step = self.state.global_step
        recorded = [None if each.policy_version == step else each.extras.get(_SAMPLING_LOGQ) for each in batch.samples]
        return spread_over(batch.samples, recorded, current)

    def _compares_as_sampled(self) -> bool:
        """Return whether distillation scores the student at its sampling temperature, over its whole vocabulary."""
        return self.args.temperature == self.args.kd_temperature and vocabulary_size(self.model) <= self._shared_ids


def _truncate_at_unknown(sample: Sample, vocabulary: int) -> Sample:
    (unknown,) = (sample.completion.id_array >= vocabulary).nonzero()
    return sample.first_tokens(unknown[0]) if len(unknown) else sample
