"""KTO (arXiv 2402.01306), which learns from completions that are each labeled desirable or undesirable."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase, TrainerCallback

from umbel.config.options import refuse_arguments
from umbel.data.encoder import LABEL
from umbel.data.limit import LengthLimit
from umbel.data.rows import NumberedRow, RowCursor, is_stream
from umbel.learning.models import Models
from umbel.learning.pack import Pack
from umbel.modeling.fast_paths import FastPaths
from umbel.rewards import GroupJudge
from umbel.rollouts.episodes import build_agent, rows_for
from umbel.rollouts.groups import Rollout, renumbered
from umbel.rollouts.prompts import ConfiguredEncoder
from umbel.rollouts.rewards import RewardSource
from umbel.rollouts.rollouts import Task
from umbel.trainers.base.search import ModelInit, takes_model_init
from umbel.trainers.base.source import Source, named_datasets, survey_of
from umbel.trainers.evaluation import FeedbackPrediction
from umbel.trainers.kto.config import KTOConfig
from umbel.trainers.kto.data import ClassWatch
from umbel.trainers.kto.plan import KTOObjective, KTOStep, side_by_side, with_same_prompt
from umbel.trainers.kto.sources import LabeledData, OnlineSource, check_prompts, labeled
from umbel.trainers.preference.trainer import PreferenceTrainer
from umbel.trainers.rollout.source import RolloutBuffer
from umbel.trainers.rollout.trainer import SamplingTrainer
from umbel.types import Sample
from umbel.utils.lists import as_list


class KTOTrainer(PreferenceTrainer, SamplingTrainer):
    """The trainer for Kahneman-Tversky optimization (KTO).

    It makes desirable completions more likely than they are under a reference model, and undesirable ones less likely.

    Args:
        model: A causal language model, or its name or folder.
        ref_model: The reference model. Defaults to a copy of the initial `model`.
        train_dataset: Rows with `prompt`, `completion` and `label`, or with `chosen` and `rejected`. The dataset may
            also be a list or a stream.
        eval_dataset: A dataset of the same kind, or a dict of several.
        compute_metrics: A function that computes extra metrics from an evaluation's `FeedbackPrediction`.
        reward_funcs: As for `GRPOTrainer`. If you pass these, the rows hold only prompts. The trainer then samples
            completions, and labels them by comparing their rewards with `reward_threshold`.
        tools, environment_factory, harness: As for `GRPOTrainer`. The completions are then whole episodes.
    """

    args: KTOConfig
    algorithm = "KTO"

    @takes_model_init
    def __init__(
        self,
        model: str | Path | nn.Module | None = None,
        ref_model: str | Path | nn.Module | None = None,
        args: KTOConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        compute_metrics: Callable[[FeedbackPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, torch.optim.lr_scheduler.LRScheduler | None] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        *,
        reward_funcs: RewardSource | Sequence[RewardSource] | None = None,
        reward_processing_classes: PreTrainedTokenizerBase | Sequence[PreTrainedTokenizerBase | None] | None = None,
        tools: Any = None,
        environment_factory: Any = None,
        harness: Callable[..., Any] | None = None,
        model_init: ModelInit | None = None,
    ) -> None:
        args = KTOConfig.given(args)
        refuse_arguments(data_collator=data_collator)
        agent = build_agent(tools, environment_factory, harness, args)
        self._given_code = {
            "rewards": reward_funcs,
            "tools": tools,
            "environment": environment_factory,
            "harness": harness,
        }
        if agent and not (reward_funcs or agent.reward_names):
            raise ValueError("Episodes are labeled by their rewards, and there are none. Pass `reward_funcs`.")
        if any(isinstance(each, GroupJudge) for each in as_list(reward_funcs)):
            raise ValueError(
                "KTO compares each reward with `reward_threshold`, but a group judge's scores are only relative to "
                "their group. Use a `RubricJudge`."
            )
        is_online, train_dataset = bool(reward_funcs or agent), rows_for(agent, train_dataset, eval_dataset, args)
        args.require_inputs(is_online)
        inputs: Any = {"datasets": (train_dataset, eval_dataset), "samples": is_online, "is_agent": bool(agent)}
        models = Models.load(model, args, processing_class, quantization_config, **inputs, peft_config=peft_config)
        self._samples = is_online or args.generate_during_eval
        self._task = Task.build(models, args, agent, reward_funcs, reward_processing_classes, self._samples)
        self._encoder = self._task.encoder if is_online else ConfiguredEncoder(models, args, False, goal="labels")
        self._limit = LengthLimit(args, models.context)
        self._data = None if is_online else LabeledData(train_dataset, eval_dataset, self._encoder, args)
        if is_online:
            check_prompts(train_dataset, eval_dataset, self._encoder, args)
        else:
            self.row_survey = survey_of(train_dataset, self._encoder, self._limit)
        super().__init__(
            models,
            args,
            train_dataset,
            eval_dataset,
            callbacks=callbacks,
            optimizers=optimizers,
            compute_metrics=compute_metrics,
            peft_config=peft_config,
            ref_model=ref_model,
        )
        self._watch = ClassWatch(args, is_needed=is_online or is_stream(train_dataset))
        self._previous: Sample | None = None
        if args.precompute_ref_log_probs:
            self.precompute_reference(self._all_to_score)
        if self._samples:  # Building it here reports a backend's errors before training.
            self.sampler = self._rollouts.sampler

    def make_source(self) -> Source[Any]:
        self.args.require_inputs(is_online=not self._data)
        if self._data:
            if self._data.train_dataset is not self.train_dataset:
                self._data = LabeledData(self.train_dataset, None, self._encoder, self.args)
            return self._data.source(self.ranks)
        args, self._prompts = self.args, self.make_prompts(self.train_dataset, self._rollouts)
        sizes = args.num_generations, args.per_device_train_batch_size, args.gradient_accumulation_steps

        def next_rollout() -> Rollout:
            return Rollout(renumbered(self._sample(self._prompts.take(args.prompts_per_step))), units=[])

        return OnlineSource(self._prompts, self._rollouts, RolloutBuffer(args.prompts_per_step, *sizes), next_rollout)

    def plan_step(self, data: list[Sample]) -> list[Pack]:
        """Return this rank's packs.

        The mismatched pairs and their KL baseline come from the whole step, so they do not depend on how it is split
        into packs.
        """
        step = KTOStep.of(data, None if self.is_evaluating else self._previous, self._limit, self.args)
        may_raise = bool(self._data) and is_stream(self.train_dataset) and not self.is_evaluating
        self._limit.report([[row] for row in data], self.log_ratio, may_raise)
        self.log_tokens(step.trained)
        if not self.is_evaluating:
            self._previous = step.last
            self._watch.observe((row.extras[LABEL] for row in data), self.state.global_step + 1 == self.state.max_steps)

        reference = dict(zip(step.for_reference, self.reference_totals(step.for_reference), strict=True))
        baseline = step.baseline(self.policy_totals, reference)
        self.log_metric("kl", baseline)
        loss = KTOObjective(self.args, reference, baseline, self.log_ratio)
        return self.pack_rows(side_by_side(step.trained), loss, len(data), loss.reads)

    def end_step(self) -> None:
        self._log.tokens(self._tokens_seen, self._encoder.cut if self.args.max_prompt_length else None)

    def derived_metrics(self, metrics: Mapping[str, float]) -> dict[str, float]:
        if {"rewards/chosen", "rewards/rejected"} <= metrics.keys():
            return {"rewards/margins": metrics["rewards/chosen"] - metrics["rewards/rejected"]}
        return {}

    def evaluate_rows(self, rows: list[NumberedRow], split: str) -> FeedbackPrediction:
        args, samples = self.args, self._data.held_out(row for _, row in rows) if self._data else []
        if self._samples:
            firsts = [same[0].prompt for same in with_same_prompt(samples)[: args.eval_rows_at_once]]
            prompts = [(each.index, {"prompt": each.content}) for each in firsts] if self._data else rows
            groups = self._sample_held_out(prompts, 1 if self._data else args.num_generations)
            samples = samples if self._data else labeled(groups, self._rollouts)
            self._rollouts.completions.write(self.state.global_step, split, groups)
        return self.evaluate_samples(samples, self._in_eval_order(samples))

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"previous": self._previous}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._previous = state.get("previous")

    @property
    def fast_paths(self) -> FastPaths:
        return self._rollouts.fast_paths if self._samples else super().fast_paths

    def _all_to_score(self) -> Iterator[list[Sample]]:
        args, data, previous = self.args, self._data, None
        assert data is not None
        for rows in data.steps(self.ranks) if self.train_dataset is not None else ():
            step = KTOStep.of(rows, previous, self._limit, args)
            previous = step.last
            yield step.for_reference
        for dataset in named_datasets(self.eval_dataset).values():
            yield KTOStep.of(self._in_eval_order(data.held_out(dataset)), None, self._limit, args).for_reference

    def _in_eval_order(self, rows: list[Sample]) -> list[Sample]:
        """Shuffle the rows in a fixed order.

        Otherwise one side of a pair would be the other's mismatched completion.
        """
        if not rows:
            return []
        return [row for _, row in RowCursor(rows, self.args.shuffle_seed, recognizes_rows=False).take_up_to(len(rows))]
