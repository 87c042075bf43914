"""The trainer for supervised fine-tuning (SFT) on texts, completions or the assistant's turns of conversations."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, TrainerCallback, set_seed

from umbel.config.options import refuse_arguments, require_one_optimizer
from umbel.data.image_spans import released
from umbel.data.rows import NumberedRow, is_stream
from umbel.learning.models import Models
from umbel.learning.pack import Pack, Scores, masked
from umbel.trainers.base.search import ModelInit, takes_model_init
from umbel.trainers.base.source import Source, check_rows, check_train_dataset, survey_of
from umbel.trainers.base.trainer import BaseTrainer
from umbel.trainers.evaluation import HeldOutValues, TokenPrediction
from umbel.trainers.sft.config import SFTConfig
from umbel.trainers.sft.entries import Entries
from umbel.trainers.sft.template import set_template
from umbel.types import Sample


class SFTTrainer(BaseTrainer):
    """A trainer for supervised fine-tuning.

    The loss is the mean over all target tokens of an optimizer step. No row attends to another.

    Args:
        model: A causal language model, or its name or path.
        train_dataset: A list, a dataset or a streaming dataset. Each row has `text`, `messages`, `prompt` and
            `completion`, or `input_ids`. A conversation may also have `tools`, and an `image` or `images`.
        eval_dataset: Rows of the same form, or a dict of several such datasets.
        processing_class: The tokenizer, or the processor if the rows have images. The default is the one that is stored
            with the model.
        compute_metrics: A function that computes extra metrics from an evaluation's `TokenPrediction`.
        formatting_func: A function that turns each row into plain text.
        data_collator, compute_loss_func, preprocess_logits_for_metrics: Not supported. Passing one raises an error that
            says what to do instead.
        model_init: A function that builds the model, as for `BaseTrainer`.
    """

    args: SFTConfig
    algorithm = "SFT"

    @takes_model_init
    def __init__(
        self,
        model: str | Path | nn.Module | None = None,
        args: SFTConfig | None = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: PreTrainedTokenizerBase | None = None,
        compute_loss_func: Any = None,
        compute_metrics: Callable[[TokenPrediction], dict[str, float]] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, torch.optim.lr_scheduler.LRScheduler | None] = (None, None),
        optimizer_cls_and_kwargs: tuple[type[torch.optim.Optimizer], dict[str, Any]] | None = None,
        preprocess_logits_for_metrics: Any = None,
        quantization_config: Any = None,
        peft_config: Any = None,
        formatting_func: Callable[[Any], str] | None = None,
        *,
        model_init: ModelInit | None = None,
    ) -> None:
        args = SFTConfig.given(args)
        refuse_arguments(
            data_collator=data_collator,
            compute_loss_func=compute_loss_func,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        require_one_optimizer(optimizers[0], optimizer_cls_and_kwargs)
        check_train_dataset(train_dataset, args)
        set_seed(args.seed)  # for the embeddings of any new tokens
        sources, datasets = (processing_class, quantization_config), (train_dataset, eval_dataset)
        models = Models.load(model, args, *sources, datasets=datasets, peft_config=peft_config)
        set_template(models, args, has_adapter=peft_config is not None or hasattr(models.policy, "peft_config"))
        self._models, self._formatting_func = models, formatting_func
        entries = self._entries(args)
        self._limit = entries.limit
        check_rows(train_dataset, eval_dataset, entries.encoder.check)
        self.row_survey = survey_of(train_dataset, entries.encoder, entries.row_limit)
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
        self._held_out = HeldOutValues()

    def token_loss(self, samples: list[Sample], scores: Scores) -> Tensor:
        """Return the loss of each token, as `[samples, tokens]`.

        The trainer masks out the tokens that are not targets, and takes the mean over the optimizer step.
        """
        weights = scores.logprobs.detach().exp() if self.args.loss_type == "dft" else 1.0
        return -scores.logprobs * weights

    def make_source(self) -> Source[list[list[Sample]]]:
        return self._entries(self.args).source(self.train_dataset, self.ranks)

    def plan_step(self, data: list[list[Sample]]) -> list[Pack]:
        rows = [sample for entry in data for sample in entry]
        trained = [sample for sample in rows if sample.completion.length]
        targets = sum(int(sample.mask_array.sum()) for sample in trained)
        self.log_tokens(trained)
        may_raise = is_stream(self.train_dataset) and not (self.is_evaluating or self.args.packing)
        self._limit.report([[row] for row in rows], self.log_ratio, may_raise)

        def loss(samples: list[Sample], scores: Scores) -> Tensor:
            assert scores.entropy is not None and scores.is_top is not None
            self.log_metric("entropy", scores.entropy, scores.mask)
            self.log_metric("mean_token_accuracy", scores.is_top, scores.mask)
            losses = self.token_loss(samples, scores) + self.router_term(scores)
            if self.is_evaluating:
                self._held_out.add(samples, scores.logprobs)
            return masked(losses, scores.mask).sum() / targets

        return self.pack(trained, loss, ["entropy", "is_top", *self.router_reads])

    def evaluate_rows(self, rows: list[NumberedRow], split: str) -> TokenPrediction:
        entries = list(map(released, self._entries(self.args).held_out(rows)))
        samples = [sample for entry in entries for sample in entry]
        if not any(sample.completion.length for sample in samples):
            raise ValueError("No held-out row has a token to train on, so there is no loss. Raise `max_length`.")
        logprobs = self._held_out.collect(samples, lambda: self.evaluate_step(entries), self.ranks)
        return TokenPrediction(samples, logprobs)

    def _entries(self, args: SFTConfig) -> Entries:
        return Entries(self._models, args, self._formatting_func)
