"""The trainer for Bradley-Terry reward models (arXiv 2203.02155)."""

import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TrainerCallback

from umbel.config.options import refuse_arguments, require_one_optimizer
from umbel.data.reader import Reader
from umbel.data.replies import reply_stop_ids
from umbel.data.rows import NumberedRow, is_stream
from umbel.data.scored_text import MARGIN, DroppingLimit, PairEncoder
from umbel.learning.adapters import classifier_adapter
from umbel.learning.models import Models
from umbel.learning.pack import Pack, Scores
from umbel.losses.reward import bradley_terry_loss
from umbel.trainers.base.search import ModelInit, takes_model_init
from umbel.trainers.base.source import RowSource, check_rows, check_train_dataset, survey_of
from umbel.trainers.base.trainer import BaseTrainer
from umbel.trainers.evaluation import FeedbackPrediction, HeldOutValues
from umbel.trainers.reward.config import RewardConfig
from umbel.trainers.sft.template import set_template
from umbel.types import Sample
from umbel.utils.classifiers import HEAD, align_tokens
from umbel.utils.models import base_model
from umbel.utils.seeds import seeded


class RewardTrainer(BaseTrainer):
    """A trainer for reward models. It makes a classifier score each chosen completion above the rejected one.

    Args:
        model: A causal language model, which gets a new linear head, or a sequence classifier with one label on a
            causal backbone. Either may be given by its name or path.
        train_dataset: A list, a dataset or a streaming dataset. Each row has `chosen` and `rejected`, and optionally a
            `prompt` and a `margin`.
        eval_dataset: Rows of the same form, or a dict of several such datasets.
        compute_metrics: A function that computes extra metrics from an evaluation's `FeedbackPrediction`.
        peft_config: The adapter to train. The head is trained and saved with it.
    """

    args: RewardConfig
    algorithm = "Reward"

    @takes_model_init
    def __init__(
        self,
        model: str | Path | nn.Module | None = None,
        args: RewardConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        compute_metrics: Callable[[FeedbackPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, torch.optim.lr_scheduler.LRScheduler | None] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Any = None,
        quantization_config: Any = None,
        peft_config: Any = None,
        *,
        model_init: ModelInit | None = None,
    ) -> None:
        args = RewardConfig.given(args)
        refuse_arguments(data_collator=data_collator, preprocess_logits_for_metrics=preprocess_logits_for_metrics)
        require_one_optimizer(optimizers[0], optimizer_cls_and_kwargs)
        check_train_dataset(train_dataset, args)
        peft_config = peft_config and classifier_adapter(peft_config)
        models = Models.load(model, args, processing_class, quantization_config, peft_config=peft_config)
        self._encoder = pair_encoder(models, args, peft_config is not None or hasattr(models.policy, "peft_config"))
        self._limit = DroppingLimit(args, models.context)
        check_rows(None, eval_dataset, self._encoder.check)
        train_dataset = self._without_long_pairs(train_dataset)
        self.row_survey = survey_of(train_dataset, self._encoder, self._limit)
        self._held_out = HeldOutValues()
        super().__init__(
            models,
            args,
            train_dataset,
            eval_dataset,
            callbacks=callbacks,
            optimizers=optimizers,
            compute_metrics=compute_metrics,
            peft_config=peft_config,
        )
        self.optimizer_cls_and_kwargs = optimizer_cls_and_kwargs

    def make_source(self) -> RowSource:
        return RowSource(self.train_dataset, self.args, self.ranks, self._encoder.row_samples)

    def plan_step(self, data: list[list[Sample]]) -> list[Pack]:
        """Split a step's pairs into packs. A pair always stays in one pack, so that its prompt is computed once."""
        pairs, args = list(filter(self._limit.admits, data)), self.args
        self._limit.report(data, self.log_ratio, is_stream(self.train_dataset) and not self.is_evaluating)
        self.log_tokens(each for pair in pairs for each in pair)
        rows = args.per_device_eval_batch_size if self.is_evaluating else args.per_device_train_batch_size
        with self._learner.batch_size_limit(2 * rows):
            return self.pack(pairs, partial(self._loss, len(pairs)))

    def evaluate_rows(self, rows: list[NumberedRow], split: str) -> FeedbackPrediction:
        pairs = [self._encoder.row_samples(row, index) for index, row in rows]
        samples = [each for pair in filter(self._limit.admits, pairs) for each in pair]
        self._limit.require_signal(len(pairs) - len(samples) // 2, len(pairs))
        rewards = self._held_out.collect(samples, lambda: self.evaluate_step(pairs), self.ranks)
        return FeedbackPrediction(samples, rewards)

    def _loss(self, pairs_in_step: int, samples: list[Sample], scores: Scores) -> Tensor:
        rewards = scores.heads[HEAD].sum((1, 2))  # The mask keeps one token of each sample.
        chosen, rejected = rewards[::2], rewards[1::2]
        margins = torch.tensor([each.extras[MARGIN] for each in samples[::2]]).to(rewards.device, non_blocking=True)
        self.log_metric("accuracy", chosen > rejected)
        self.log_metric("margin", chosen - rejected)
        self.log_metric("mean_reward", rewards)
        self._learner.metrics.extreme("min_reward", "min", rewards)
        self._learner.metrics.extreme("max_reward", "max", rewards)
        if self.is_evaluating:
            self._held_out.add(samples, rewards)
        centering = self.args.center_rewards_coefficient or 0.0
        return bradley_terry_loss(chosen, rejected, margins, centering).sum() / pairs_in_step

    def _without_long_pairs(self, dataset: Any) -> Any:
        """Check a dataset's rows, and filter them by `max_length` so that every batch is full.

        A stream is filtered in each step instead.
        """
        if dataset is None or is_stream(dataset):
            return dataset
        kept: list[int] = []
        check_rows(dataset, None, lambda rows: kept.extend(self._encoder.admitted(rows, self._limit)))
        self._limit.require_signal(dropped := len(dataset) - len(kept), len(dataset))
        if not dropped:
            return dataset
        warnings.warn(
            f"{dropped:,} of the {len(dataset):,} training pairs are longer than {self._limit.tokens} tokens, and are "
            "left out. Raise `max_length` to keep them.",
            stacklevel=2,
        )
        return dataset.select(kept) if isinstance(dataset, Dataset) else [dataset[index] for index in kept]


def pair_encoder(models: Models, args: RewardConfig, has_adapter: bool) -> PairEncoder:
    """Set up the chat template and the special tokens of a reward model, and return the encoder of its rows."""
    with seeded(args.seed, "new tokens"):
        set_template(models, args, has_adapter)
    classifier = base_model(models.policy)
    align_tokens(classifier, models.tokenizer, reply_stop_ids(classifier, models.tokenizer))
    return PairEncoder(models.tokenizer, Reader("pairs", needs_prompt=False), **models.encoder_parts)
