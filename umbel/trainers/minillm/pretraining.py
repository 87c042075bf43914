"""The language-modeling loss on plain text, which preserves a distilled model's general abilities."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from umbel.data.encoder import Encoder
from umbel.data.rows import all_rows, is_stream
from umbel.learning.pack import Pack, Scores
from umbel.modeling.traits import context_length
from umbel.trainers.base.source import RowSource
from umbel.trainers.grpo.trainer import GRPOTrainer
from umbel.types import Completion, Prompt, Sample
from umbel.utils.models import base_model


class Texts:
    """The supply of plain texts, as extra packs for each step."""

    def __init__(self, dataset: Any, trainer: GRPOTrainer) -> None:
        self._trainer, self._args = trainer, trainer.args
        self._context = context_length(base_model(trainer.model))
        self._encoder = Encoder(trainer.sampler.tokenizer)
        self.source = RowSource(dataset, trainer.args, trainer.ranks, self._read)

    def packs(self, completions: int) -> list[Pack]:
        """Return packs whose losses sum to `pretrain_loss_coef` times the mean loss over the step's text tokens."""
        rows = self.source.take_rows(self._args.pretrain_batch_size or completions)
        texts = [text for text in rows if text.completion.length]
        weight = self._args.pretrain_loss_coef / max(sum(text.completion.length for text in texts), 1)

        def loss(_: list[Sample], scores: Scores) -> Tensor:
            self._trainer.log_metric("minillm/pretrain_loss", -scores.logprobs, scores.mask)
            return -scores.logprobs.sum() * weight

        return self._trainer.pack(texts, loss, temperature=1.0)

    def _read(self, row: Any, index: int) -> Sample:
        length = min(filter(None, (self._args.pretrain_max_length, self._context)))
        ids = self._encoder.text_ids(_text_of(row, index), length)[:length]
        return Sample(Prompt(ids[:1], index=index), Completion(ids[1:]))


def check_texts(dataset: Any) -> None:
    """Raise unless every row has a text. The rows of a stream are checked later, as they arrive."""
    if dataset is None:
        return
    if isinstance(dataset, Mapping | str) or not (is_stream(dataset) or len(dataset)):
        raise ValueError("`pretrain_dataset` must hold at least one row: a string, or a dict with a 'text' key.")
    for index, row in enumerate(() if is_stream(dataset) else all_rows(dataset)):
        _text_of(row, index)


def _text_of(row: Any, index: int) -> str:
    text = row.get("text") if isinstance(row, Mapping) else row
    if not isinstance(text, str):
        raise ValueError(
            f"Row {index} of `pretrain_dataset` is {row!r:.80}. Give a string, or a dict with a 'text' string."
        )
    return text
