"""Tokenizing a prompt with its completion for a reward model, in the same way for training it and for using it."""

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from umbel.data.cells import is_blank
from umbel.data.encoder import LABEL, Encoder
from umbel.data.images import blocks, column_images, image_blocks
from umbel.data.limit import CUT, LengthLimit
from umbel.data.messages import texts
from umbel.data.reader import Example, common_length
from umbel.types import Completion, Prompt, Sample

MARGIN = "margin"

_ROWS_AT_ONCE = 256
_LONGEST_COUNTED = 2**15  # characters; a tokenizer needs hundreds of bytes for each
_TOKENS_PER_TEXT, _SAFETY = 16, 1.1  # generous allowances for a template's markup, and for tokens that merge


def scored_ids(
    encoder: Encoder, prompt: Any, completion: Any, end: list[int], options: Mapping[str, Any] | None = None
) -> list[int]:
    """Return the ids of a prompt and its completion, tokenized as one text.

    Args:
        end: The ids that follow a plain text. A conversation ends as its chat template ends it.
        options: Keyword arguments for the chat template.
    """
    if isinstance(prompt, str):
        return encoder.text_ids(prompt + completion) + end
    return encoder.transcript_ids(_joined(_text(prompt), _text(completion)), **options or {})


@dataclass
class PairEncoder(Encoder):
    """An encoder of preference pairs for a classifier.

    A sample's prompt is the tokens that both sides share. Its loss mask marks the one token that the classifier reads,
    which is the last one that is not padding.
    """

    def read(self, row: Any, index: int, is_stored: bool = True) -> Example:
        example = self.reader.read(row, index)
        if column_images(example.columns) or image_blocks(example.messages):
            raise NotImplementedError(f"Row {index} holds an image, but a reward model reads only text. Remove it.")
        example = super().read(row, index, is_stored)
        example.ignored = [name for name in example.ignored if name != MARGIN]
        _margin(example)
        return example

    def samples(self, example: Example) -> list[Sample]:
        sides = [np.array(self._ids(example, each), dtype=np.int32) for each in example.completions]
        places = [np.flatnonzero(ids != self.tokenizer.pad_token_id).max(initial=0) for ids in sides]
        if not min(places):
            raise ValueError(f"A side of row {example.index} has fewer than two tokens. Fill it in or filter it out.")
        start = min(max(common_length(*(ids.tolist() for ids in sides)), 1), *places)
        return [
            Sample(
                Prompt(ids[:start], self.columns(example), example.index),
                Completion(ids[start:]),
                np.arange(start, len(ids)) == place,
                {LABEL: label, MARGIN: _margin(example)},
            )
            for ids, place, label in zip(sides, places, example.labels, strict=True)
        ]

    def admitted(self, rows: Iterable[Any], limit: "DroppingLimit") -> Iterator[int]:
        """Check the rows, and yield the indices of those that `limit` admits.

        Rendering and tokenizing both sides of every pair is slow. So the bare texts are counted first, in batches and
        with the prompt once, and a pair is encoded only if it may be too long, or is the first of its kind.
        """
        examples = (self.read(row, index) for index, row in enumerate(rows))
        markup: dict[Any, int] = {}  # the most tokens that the template has added to a pair of each kind
        while block := [(each, self._bare_texts(each)) for each in islice(examples, _ROWS_AT_ONCE)]:
            encoded = iter(
                self.template.text.encode_all([text for _, parts in block for part in parts for text in part])
            )
            for example, parts in block:
                prompt, *sides = [sum(map(len, islice(encoded, len(part)))) for part in parts] or [0, 0]
                kind = example.layout, *sorted({each["role"] for each in example.messages})
                bare, allowance = prompt + max(sides), _TOKENS_PER_TEXT * sum(map(len, parts))
                bound = _SAFETY * bare + allowance + markup.get(kind, math.inf)
                if prompt + min(sides) < 2 or bound >= (limit.tokens or math.inf):
                    samples = self.samples(example)
                    if parts and (added := max(each.pairs[0].length for each in samples) - bare) >= 0:
                        markup[kind] = max(added, markup.get(kind, 0))
                    if not limit.admits(samples):
                        continue
                yield example.index

    def _bare_texts(self, example: Example) -> list[list[str]]:
        """Return the texts of the prompt and of each side, or nothing if their tokens do not bound the pair's."""
        if example.options or any(each.keys() - {"role", "content"} for each in example.messages):
            return []
        parts = [
            [part] if isinstance(part, str) else [text for message in part for text in texts(message)]
            for part in (example.prompt, *example.completions)
        ]
        whole = "".join(text for part in parts for text in part)
        # A template may drop reasoning, and a control token in a message is escaped into several tokens.
        is_rewritten = example.messages and ("</think>" in whole or self.template.text.controls_in(whole))
        return [] if is_rewritten or len(whole) > _LONGEST_COUNTED else parts

    def _ids(self, example: Example, completion: Any) -> list[int]:
        eos, end = self.tokenizer.eos_token, []
        if isinstance(completion, str) and eos and not f"{example.prompt}{completion}".endswith(eos):
            end = [self.tokenizer.eos_token_id]
        return scored_ids(self, example.prompt, completion, end, example.options)


class DroppingLimit(LengthLimit):
    """A limit that empties a long sample instead of truncating it, because a classifier reads the last token."""

    outcome = "left out"

    def apply(self, sample: Sample) -> Sample:
        return sample if self.admits([sample]) else replace(sample.first_tokens(0), extras=sample.extras | {CUT: True})

    def admits(self, samples: list[Sample]) -> bool:
        return self.tokens is None or all(each.length <= self.tokens for sample in samples for each in sample.pairs)

    def require_signal(self, emptied: int, rows: int) -> None:
        if emptied == rows:
            raise ValueError(
                f"All {rows} pairs that were checked are longer than {self.tokens} tokens, and such pairs are left "
                "out. Raise `max_length` or set it to None."
            )


def _margin(example: Example) -> float:
    if is_blank(cell := example.columns.get(MARGIN)):
        return 0.0
    try:
        margin = float(cell)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        margin = math.nan
    if not math.isfinite(margin):
        raise ValueError(f"The margin of row {example.index} is {cell!r:.80}. Give a finite number.")
    return margin


def _text(prompt: Any) -> Any:
    """Flatten content blocks to strings, because a classifier's chat template would print their `repr`."""
    if not any(blocks(prompt)):
        return prompt
    if image_blocks(prompt):
        warnings.warn("A reward model reads a prompt's text, and not its images.", stacklevel=2)
    return [{**message, "content": "".join(texts(message))} for message in prompt]


def _joined(prompt: Any, completion: Any) -> Any:
    """Concatenate the messages, merging a prefilled reply with its continuation into one turn."""
    if not (prompt and completion) or prompt[-1]["role"] != "assistant":
        return prompt + completion
    opening, (first, *rest) = prompt[-1]["content"], completion
    return [*prompt[:-1], {**first, "content": opening + first["content"].removeprefix(opening)}, *rest]
