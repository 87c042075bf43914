"""The trainer for direct preference optimization (DPO, arXiv 2305.18290)."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin, TrainerCallback

from umbel.config.options import refuse_arguments
from umbel.data.encoder import Encoder
from umbel.data.image_spans import released
from umbel.data.limit import LengthLimit
from umbel.data.reader import Reader
from umbel.data.rows import NumberedRow, all_rows, is_stream
from umbel.learning.models import Models
from umbel.learning.pack import Pack
from umbel.trainers.base.search import ModelInit, takes_model_init
from umbel.trainers.base.source import RowSource, check_rows, check_train_dataset, named_datasets, survey_of
from umbel.trainers.dpo.config import DPOConfig
from umbel.trainers.dpo.objective import DPOObjective, Pair, to_score
from umbel.trainers.evaluation import FeedbackPrediction
from umbel.trainers.preference.trainer import PreferenceTrainer
from umbel.types import Sample


class DPOTrainer(PreferenceTrainer):
    """A trainer for direct preference optimization.

    It makes each chosen completion more likely than the rejected one, relative to a reference model.

    Args:
        model: A causal language model, or its name or path.
        ref_model: The reference model. The default is a copy of `model` as it was passed in.
        train_dataset: A list, a dataset or a streaming dataset. Each row has `chosen` and `rejected`, and optionally a
            `prompt`.
        eval_dataset: Rows of the same form, or a dict of several such datasets.
        compute_metrics: A function that computes extra metrics from an evaluation's `FeedbackPrediction`.
    """

    args: DPOConfig
    algorithm = "DPO"
    samples_per_row = 2

    @takes_model_init
    def __init__(
        self,
        model: str | Path | nn.Module | None = None,
        ref_model: str | Path | nn.Module | None = None,
        args: DPOConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        compute_metrics: Callable[[FeedbackPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, torch.optim.lr_scheduler.LRScheduler | None] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        *,
        model_init: ModelInit | None = None,
    ) -> None:
        args = DPOConfig.given(args)
        refuse_arguments(data_collator=data_collator)
        check_train_dataset(train_dataset, args)
        sources, datasets = (processing_class, quantization_config), (train_dataset, eval_dataset)
        models = Models.load(model, args, *sources, datasets=datasets, peft_config=peft_config)
        self._models, self._limit = models, LengthLimit(args, models.context)
        encoder = self._encoder(args)
        check_rows(train_dataset, eval_dataset, encoder.check)
        self.row_survey = survey_of(train_dataset, encoder, self._limit)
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
        if args.precompute_ref_log_probs:
            self.precompute_reference(self._all_to_score)

    def make_source(self) -> RowSource:
        return RowSource(self.train_dataset, self.args, self.ranks, self._encoder(self.args).row_samples)

    def plan_step(self, data: list[Pair]) -> list[Pack]:
        """Split a step's pairs into packs. A pair always stays in one pack, so that its prompt is computed once."""
        pairs = self._trained(data)
        self._limit.report(data, self.log_ratio, is_stream(self.train_dataset) and not self.is_evaluating)
        self.log_tokens(each for pair in pairs for each in pair)
        loss = DPOObjective(self, self.args, pairs)
        return self.pack_rows(pairs, loss, len(pairs), loss.reads)

    def evaluate_rows(self, rows: list[NumberedRow], split: str) -> FeedbackPrediction:
        pairs = self._encoded(rows)
        return self.evaluate_samples([each for pair in pairs for each in pair], pairs)

    def _encoder(self, args: DPOConfig) -> Encoder:
        """Build an encoder from the current options, which a script may have changed."""
        return self._models.encoder(args, Reader("pairs"), self._limit)

    def _encoded(self, rows: Iterable[NumberedRow]) -> list[Pair]:
        encoder = self._encoder(self.args)
        return [released(encoder.row_samples(row, index)) for index, row in rows]

    def _trained(self, pairs: list[Pair]) -> list[Pair]:
        """Truncate the pairs to `max_length`, and drop each pair that has a completion with no token left."""
        limited = (list(map(self._limit.apply, pair)) for pair in pairs)
        return [pair for pair in limited if all(each.mask_array.any() for each in pair)]

    def _all_to_score(self) -> Iterator[list[Sample]]:
        size = (self.args.precompute_ref_batch_size or self.args.per_device_train_batch_size) * self.ranks.size
        for dataset in (self.train_dataset, *named_datasets(self.eval_dataset).values()):
            rows = enumerate(() if dataset is None else all_rows(dataset))
            while batch := self.ranks.from_main(lambda: self._encoded(islice(rows, size))):  # noqa: B023
                yield to_score(self._trained(batch), self.args)
