"""Truncating samples to `max_length`, and counting the rows that lose content."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from umbel.types import Completion, Sample

# Keys of `Sample.extras`. They record that the sample was truncated, that the chat template dropped part of its row,
# and where its first reply begins if there are targets before that reply.
CUT, INCOMPLETE, FIRST_REPLY = "data/cut", "data/incomplete", "data/first_reply"
_MIN_ROWS_CHECKED = 32


class RowStatus(NamedTuple):
    """Flags for the content that a row has lost.

    Attributes:
        is_empty: Whether the row has no training signal: no target or reply is left, or a pair's sides are identical.
    """

    is_truncated: bool
    is_empty: bool
    is_incomplete: bool


@dataclass
class LengthLimit:
    """A limit of `tokens` per sequence. Truncation keeps the start, unless `truncation_mode` says otherwise.

    Attributes:
        args: A config with `max_length`, or None.
        outcome: What happens to a longer row, in the words that a summary uses.
    """

    outcome: ClassVar[str] = "truncated"
    args: Any
    context: int | None
    _rows: int = 0
    _emptied: int = 0

    @property
    def tokens(self) -> int | None:
        return min(filter(None, (self.args and self.args.max_length, self.context)), default=None)

    @property
    def keeps_end(self) -> bool:
        return getattr(self.args, "truncation_mode", None) == "keep_end"

    def apply(self, sample: Sample) -> Sample:
        """Truncate a sample. A truncated sample is no longer `finished`, and its completion may be empty."""
        if (tokens := self.tokens) is None or all(each.length <= tokens for each in sample.pairs):
            return sample
        if not sample.forks:
            return replace(self._truncate(sample, tokens), extras=sample.extras | {CUT: True})
        parts = [Sample.from_sequences(sample.prompt, [each]) for each in sample.sequences]
        parts = [part for part in parts if self.keeps_end or len(part.prompt.id_array) < tokens] or parts[:1]
        truncated = Sample.from_sequences(
            sample.prompt, [self.apply(part).sequences[0] for part in parts], finished=False
        )
        names = "prompt", "completion", "loss_mask", "forks", "versions"
        return replace(sample, **{name: getattr(truncated, name) for name in names}, extras=sample.extras | {CUT: True})

    def status(self, row: list[Sample]) -> RowStatus:
        """Return the status of a row, given its samples either before or after truncation."""
        row, last = list(map(self.apply, row)), np.inf if self.keeps_end else self.tokens or np.inf
        is_empty = any(not each.mask_array.any() or each.extras.get(FIRST_REPLY, 0) >= last for each in row)
        if len(row) == 2:
            is_empty |= row[0].prompt.key == row[1].prompt.key and row[0].completion.ids == row[1].completion.ids
        return RowStatus(
            any(CUT in each.extras for each in row), is_empty, any(INCOMPLETE in each.extras for each in row)
        )

    def report(self, rows: list[list[Sample]], log_ratio: Callable[[str, float, float], None], judges: bool) -> None:
        """Log the shares of truncated, empty and incomplete rows. With `judges`, also pass the counts to `judge`."""
        statuses = list(map(self.status, rows))
        for name, flags in zip(("cut", "empty", "incomplete"), zip(*statuses, strict=True), strict=False):
            log_ratio(f"rows/{name}_ratio", sum(flags), len(rows))
        if judges:
            self.judge(sum(each.is_truncated and each.is_empty for each in statuses), len(rows))

    def judge(self, emptied: int, rows: int) -> None:
        """Count more rows of a stream, which cannot be checked in advance, and raise if truncation emptied most."""
        self._rows, self._emptied = self._rows + rows, self._emptied + emptied
        if self._rows >= _MIN_ROWS_CHECKED:
            self.require_signal(self._emptied, self._rows)

    def require_signal(self, emptied: int, rows: int) -> None:
        if 2 * emptied > rows:
            raise ValueError(
                f"A limit of {self.tokens} tokens leaves {emptied} of the {rows} rows that were checked without a "
                "training signal: their replies, or the part in which a pair's sides differ, begin after the limit. "
                f"{self._remedy}"
            )

    @property
    def _remedy(self) -> str:
        option = "truncation_mode='keep_end'" if hasattr(self.args, "truncation_mode") else "max_prompt_length"
        return f"Raise `max_length` or set it to None, or set `{option}` to keep only the end of long prompts."

    def _truncate(self, sample: Sample, tokens: int) -> Sample:
        prompt = sample.prompt
        dropped = len(prompt.id_array) + sample.completion.length - tokens if self.keeps_end else 0
        if any(span.start < dropped or span.stop > dropped + tokens for span in prompt.images):
            raise ValueError(
                f"Row {prompt.index} is longer than {tokens} tokens, and that limit would truncate its images. Raise "
                "`max_length` or set it to None, or use smaller images."
            )
        if not self.keeps_end:
            return sample.first_tokens(max(tokens - len(prompt.id_array), 0))
        # If the whole prompt is dropped, the first remaining token becomes the prompt, because nothing predicts it.
        ids, seam = (
            np.concatenate([prompt.id_array, sample.completion.id_array]),
            max(len(prompt.id_array), dropped + 1),
        )
        images = tuple(replace(span, start=span.start - dropped) for span in prompt.images)
        return replace(
            sample,
            prompt=replace(prompt, ids=ids[dropped:seam], images=images),
            completion=Completion(ids[seam:], finished=False),
            loss_mask=sample.mask_array[seam - len(prompt.id_array) :],
        )
