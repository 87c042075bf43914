"""What a data set's rows become when they are encoded, in sum."""

import copy
import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from umbel.data.encoder import Encoder
from umbel.data.images import undecoded
from umbel.data.limit import INCOMPLETE, LengthLimit, Losses
from umbel.data.rows import NumberedRow
from umbel.types import Sample, joined_keys

_ROWS, _ROWS_WITH_IMAGES = 128, 8  # enough to judge by, and quick
KINDS = ("truncated", "empty", "incomplete", "duplicated")


@dataclass
class Survey:
    """Counts rows as `add` encodes them.

    Attributes:
        limit: That of a trainer which reads its completions from the rows.
        ignored: For each column that does not reach the model, the number of rows in which it holds something.
        lengths: The tokens of each row's longest sequence, after any truncation.
        rows: For each of `KINDS`, the rows that are of it.
        emptied: How many rows are empty because they were truncated.
    """

    encoder: Encoder
    limit: LengthLimit | None = None
    layouts: Counter[str] = field(default_factory=Counter)
    ignored: Counter[str] = field(default_factory=Counter)
    lengths: list[int] = field(default_factory=list)
    targets: int = 0
    rows: dict[str, list[int]] = field(default_factory=lambda: {kind: [] for kind in KINDS})
    emptied: int = 0
    _seen: set[bytes] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.encoder = copy.copy(self.encoder)  # so that the run's count of cut prompts stays its own

    @classmethod
    def of_some(cls, dataset: Any, encoder: Encoder, limit: LengthLimit | None = None) -> "Survey":
        """Survey rows from all over a data set that is not a stream."""
        dataset, count = undecoded(dataset), min(_ROWS_WITH_IMAGES if encoder.vision else _ROWS, len(dataset))
        places = (place * len(dataset) // count for place in range(count))
        return cls(encoder, limit).add_all((index, dataset[index]) for index in places)

    def add_all(self, rows: Iterable[NumberedRow]) -> "Survey":
        for index, row in rows:
            self.add(row, index)
        return self

    def add(self, row: Any, index: int) -> list[Sample]:
        """Count a row, and return its samples as they will be trained. A prompt for sampling has no completion."""
        encoder, cut = self.encoder, self.encoder.cut
        example = encoder.read(row, index)
        samples = encoder.samples(example) if self.limit else [encoder.prompt_sample(example)]
        samples = list(map(self.limit.apply, samples)) if self.limit else samples
        losses = self.limit.losses(samples) if self.limit else Losses(False, False, INCOMPLETE in samples[0].extras)
        digest = hashlib.blake2b(repr(example.labels).encode(), digest_size=12)
        for sample in samples:
            digest.update(np.concatenate([*map(joined_keys, sample.pairs), sample.mask_array]).tobytes())
        flags = losses.is_cut or encoder.cut > cut, losses.is_empty, losses.is_incomplete, digest.digest() in self._seen
        for kind in (kind for kind, flag in zip(KINDS, flags, strict=True) if flag):
            self.rows[kind].append(index)
        self._seen.add(digest.digest())
        self.layouts[example.layout] += 1
        self.ignored.update(example.ignored)
        longest = max(each.length for sample in samples for each in sample.pairs)
        self.lengths.append(min(longest, (self.limit and self.limit.tokens) or longest))
        self.targets += sum(int(sample.mask_array.sum()) for sample in samples)
        self.emptied += losses.is_cut and losses.is_empty
        return samples

    def require_signal(self) -> None:
        """Raise if truncation leaves most rows nothing to teach."""
        if self.limit:
            self.limit.require_signal(self.emptied, len(self.lengths))
