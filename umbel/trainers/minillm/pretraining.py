"""The language-modelling loss on plain text, which keeps a distilled model's general skill."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import PreTrainedTokenizerBase

from umbel.data.prompts import encode_text
from umbel.data.rows import RowCursor, all_rows, is_stream
from umbel.scoring import Scorer
from umbel.trainers.base.passes import Passes
from umbel.trainers.minillm.config import MiniLLMConfig
from umbel.types import Completion, Prompt, Sample


@dataclass
class TextPack:
    """One forward pass over texts. Each token has `weight` in the step's loss."""

    samples: list[Sample]
    weight: float


class TextFeed:
    """Gives each step its texts, the same on every rank."""

    def __init__(self, dataset: Any, tokenizer: PreTrainedTokenizerBase, args: MiniLLMConfig, context: int | None):
        if isinstance(dataset, Mapping | str) or not (is_stream(dataset) or len(dataset)):
            raise ValueError("`pretrain_dataset` must hold at least one row: a string, or a dict with a 'text' key.")
        self._dataset, self._tokenizer, self._args = dataset, tokenizer, args
        self._max_length = min(args.pretrain_max_length, context or args.pretrain_max_length)
        rows: Iterable[Any] = () if is_stream(dataset) else all_rows(dataset)
        for index, row in enumerate(rows):
            _text_of(row, index)
        self.go_to(0, 0)

    @property
    def position(self) -> tuple[int, int]:
        return self._cursor.epoch, self._cursor.offset

    def go_to(self, epoch: int, offset: int) -> None:
        self._cursor = RowCursor(self._dataset, self._args.shuffle_seed, epoch, offset)

    def plan(self, passes: Passes, scorer: Scorer, completions: int) -> list[TextPack]:
        """This rank's packs. Their loss adds up to `pretrain_loss_coef` × the mean over the step's text tokens."""
        samples = passes.ranks.from_main(lambda: self._take(self._args.pretrain_batch_size or completions))
        weight = self._args.pretrain_loss_coef / max(sum(len(sample.completion.ids) for sample in samples), 1)
        shares = passes.cut(scorer, samples, self._args.per_device_train_batch_size)
        return [TextPack(batch, weight) for batch in passes.mine(shares)]

    def _take(self, count: int) -> list[Sample]:
        rows = [(index, _text_of(row, index)) for index, row in self._cursor.take_up_to(count)]
        texts = [(index, encode_text(self._tokenizer, text)[: self._max_length]) for index, text in rows]
        return [
            Sample(Prompt(tuple(ids[:1]), index=index), Completion(tuple(ids[1:]))) for index, ids in texts if ids[1:]
        ]


def _text_of(row: Any, index: int) -> str:
    text = row.get("text") if isinstance(row, Mapping) else row
    if not isinstance(text, str):
        raise ValueError(
            f"Row {index} of `pretrain_dataset` is {row!r:.80}. Give a string, or a dict with a 'text' string."
        )
    return text
