"""KTO (arXiv 2402.01306): learning from completions that are each marked desirable or undesirable."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerBase, TrainerCallback

from umbel.data.feedback import LABEL
from umbel.data.rows import NumberedRow, RowCursor, is_stream
from umbel.modeling.traits import context_length
from umbel.scoring import TokenScores
from umbel.scoring.readers import with_mean_logits
from umbel.trainers.base.passes import pairs_of
from umbel.trainers.base.policy import load_policy, policy_tokenizer, prepare_policy, router_coefficient
from umbel.trainers.base.reference import Reference
from umbel.trainers.base.state import Progress
from umbel.trainers.evaluation import FeedbackPrediction
from umbel.trainers.kto.config import KTOConfig
from umbel.trainers.kto.data import ClassWatch, LengthLimit
from umbel.trainers.kto.objective import PLACE, KTOObjective
from umbel.trainers.kto.plan import KTOPack, KTOPlanner, with_same_prompt
from umbel.trainers.kto.precomputed import PrecomputedReference
from umbel.trainers.kto.sources import LabelledFeed, OnlineFeed
from umbel.trainers.policy_trainer import PolicyTrainer
from umbel.trainers.rollout.metrics import rollout_metrics
from umbel.trainers.rollout.prompts import named_datasets
from umbel.trainers.rollout.rewards import RewardFunctions, RewardSource
from umbel.trainers.rollout.sampler import prompt_encoder
from umbel.types import Group, Ids, Prompt, Sample
from umbel.utils.models import base_model


class KTOTrainer(PolicyTrainer[KTOPack]):
    """Raises the likelihood of desirable completions over a reference's, and lowers that of undesirable ones.

    Args:
        model: A causal language model, or its name or folder.
        ref_model: By default, a copy of `model` as it was passed.
        train_dataset: Rows of `prompt`, `completion` and `label`, or of `chosen` and `rejected`; a list or a stream.
        eval_dataset: The same, or a dict of several.
        compute_metrics: Turns an evaluation's `FeedbackPrediction` into further metrics.
        reward_funcs: As for `GRPOTrainer`. With these, the rows are prompts alone: the trainer samples completions,
            and labels them by `reward_threshold`.
    """

    args: KTOConfig
    _method = "KTO"
    _previous: Ids | None = None

    def __init__(
        self,
        model: str | Path | nn.Module,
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
    ) -> None:
        args = KTOConfig.given(args)
        if data_collator is not None:
            raise NotImplementedError("Batches are packed without padding, so there is no `data_collator`. Remove it.")
        args.require_inputs(is_online=bool(reward_funcs))
        model = load_policy(model, args, quantization_config)
        tokenizer = policy_tokenizer(processing_class, model, args)
        judge = RewardFunctions(reward_funcs, reward_processing_classes, args.reward_weights, tokenizer, args)
        model = prepare_policy(model, args, peft_config, ref_model)

        self._feed: LabelledFeed | OnlineFeed
        if reward_funcs:
            encoder = prompt_encoder(model, tokenizer, args)
            self._feed = OnlineFeed(train_dataset, eval_dataset, encoder, args, self._sample_for_step)
        else:
            encoder = prompt_encoder(model, tokenizer, args, samples=False)
            self._feed = LabelledFeed(train_dataset, eval_dataset, encoder, args)
        super().__init__(
            model,
            args,
            encoder,
            judge,
            train_dataset=train_dataset,
            eval_dataset=eval_dataset,
            processing_class=tokenizer if processing_class is None else processing_class,
            callbacks=callbacks,
            optimizers=optimizers,
            compute_metrics=compute_metrics,
        )
        self._reference = Reference(self.model, ref_model, self._passes, self._parallelism)
        self._scorer = self._passes.scorer(self.model)
        limit = LengthLimit(min(filter(None, (args.max_length, context_length(base_model(model)))), default=None))
        self._planner = KTOPlanner(args, self._scorer, self._reference.score, limit, self._passes, self._metrics)
        self._objective = KTOObjective(args, self._metrics, router_coefficient(model, args))
        self._watch = ClassWatch(args, is_needed=bool(reward_funcs) or is_stream(train_dataset))
        if args.precompute_ref_log_probs:
            self._planner.score_reference, self._reference = self._precompute(self._reference).score, None
        if reward_funcs or args.generate_during_eval:
            self._eval_encoder = prompt_encoder(model, tokenizer, args)
            self._build_sampler(self._scorer.at(args.temperature))

    def _precompute(self, reference: Reference) -> PrecomputedReference:
        args, feed = self.args, self._feed
        assert isinstance(feed, LabelledFeed)
        if self.train_dataset is not None and is_stream(self.train_dataset):
            raise ValueError("A stream's rows are not known ahead. Turn `precompute_ref_log_probs` off.")

        def batches() -> Iterator[list[Sample]]:
            previous = None
            for rows in feed.steps() if self.train_dataset is not None else ():
                step = self._planner.pair_up(rows, previous)
                previous = step.last_completion
                yield step.for_reference
            for dataset in named_datasets(self.eval_dataset).values():
                yield self._planner.pair_up(self._in_eval_order(feed.held_out(dataset)), None).for_reference

        folder = Path(args.precompute_ref_cache_dir or Path(args.output_dir) / "_reference_cache")
        rows = args.precompute_ref_batch_size or args.per_device_train_batch_size
        with self._runnable():
            return PrecomputedReference(reference, batches, rows, args.mixed_precision, folder, self._ranks)

    # Training

    def _tickets_per_epoch(self) -> int | None:
        return self._feed.tickets_per_epoch

    def _plan_step(self, tickets: int) -> list[KTOPack]:
        take = partial(self._feed.take, tickets * self.args.slot_size)
        rows = take() if isinstance(self._feed, OnlineFeed) else self._ranks.from_main(take)  # a stream may differ
        step = self._planner.pair_up(rows, self._previous)
        self._previous = step.last_completion
        self._tokens += sum(row.tokens.length for row in step.trained)
        self._watch.observe((row.extras[LABEL] for row in rows), self.state.global_step + 1 == self.state.max_steps)
        return self._planner.plan(step, self.args.per_device_train_batch_size)

    def _sample_for_step(self, prompts: list[Prompt]) -> list[Group]:
        self._unlogged = self._sample_groups(self._ranks.from_main(lambda: prompts), self.args.num_generations)
        self._sampler.rest()
        for name, value in rollout_metrics(self._unlogged, self._judge.names).items():
            self.log_metric(name, value)
        return self._unlogged

    def _score_pack(self, model: nn.Module, pack: KTOPack) -> TokenScores:
        balances_router = bool(self._objective.router_coef and pack.samples)
        return self._scorer.score(pairs_of(pack.samples), model, balances_router, with_mean_logits)

    def _scores_to_loss(self, pack: KTOPack, scores: TokenScores) -> Tensor:
        return self._objective(pack, scores)

    def _flush_metrics(self) -> dict[str, float]:
        metrics = super()._flush_metrics()
        if {"rewards/chosen", "rewards/rejected"} <= metrics.keys():
            metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
        return metrics

    # Checkpoints

    def _batch_shape(self) -> dict[str, Any]:
        args = self.args
        return {
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "batch size × processes": args.slot_size,
        }

    def _progress(self, blank: Progress) -> Progress:
        return replace(blank, cursor=self._feed.position, prompts=self._feed.taken, extra={"previous": self._previous})

    def _resume(self, progress: Progress | None) -> None:
        progress = progress or Progress({})
        self._feed.go_to(progress)
        self._previous = tuple(progress.extra.get("previous") or ()) or None

    # Evaluation

    def _evaluate_rows(self, batches: DataLoader[Any], split: str) -> tuple[FeedbackPrediction, dict[str, float]]:
        args, feed = self.args, self._feed
        if isinstance(feed, OnlineFeed):
            groups = self._sample_held_out(batches, args.num_generations, split)
            rows, metrics = feed.label(groups), rollout_metrics(groups, self._judge.names)
        else:
            rows, metrics = feed.held_out(row for batch in batches for _, row in batch), {}
            if args.generate_during_eval:
                firsts = [same[0].prompt for same in with_same_prompt(rows)[: self._eval_batch_rows()]]
                self._sample_held_out([[(each.index, {"prompt": each.content}) for each in firsts]], 1, split)
        for place, row in enumerate(rows):
            row.extras[PLACE] = place
        step = self._planner.pair_up(self._in_eval_order(rows), None)
        with self._objective.recording() as rewards:
            self._log_eval_loss(self._planner.plan(step, args.per_device_eval_batch_size))
        return FeedbackPrediction(rows, dict(self._ranks.gather(lambda: rewards))), metrics

    def _sample_held_out(self, batches: Iterable[list[NumberedRow]], size: int, split: str) -> list[Group]:
        groups = [group for batch in batches for group in self._eval_groups(batch, self._eval_encoder, size)]
        self._sampler.rest()
        if self.args.logs_completions:
            self._run_log.completions(self.state.global_step, split, groups)
        return groups

    def _in_eval_order(self, rows: list[Sample]) -> list[Sample]:
        """Shuffled once, or the two sides of a pair would be each other's mismatched completion."""
        return [row for _, row in RowCursor(rows, self.args.shuffle_seed).take_up_to(len(rows))] if rows else []
