"""Summary statistics of a dataset's encoded rows."""

import copy
import hashlib
from collections import Counter
from dataclasses import dataclass, field
from itertools import compress
from typing import Any

import numpy as np

from umbel.data.encoder import Encoder
from umbel.data.images import undecoded
from umbel.data.limit import INCOMPLETE, LengthLimit, RowStatus
from umbel.types import Sample, joined_keys

_ROWS, _ROWS_WITH_IMAGES = 128, 8  # large enough to be representative, and still quick


@dataclass
class Survey:
    """Statistics of the rows that `add` has encoded.

    Attributes:
        limit: The length limit, for a trainer that reads its completions from the rows.
        ignored: For each column that does not reach the model, the number of rows in which it is not empty.
        lengths: The token count of each row's longest sequence, after any truncation.
        rows: The indices of the rows that are too long, empty, incomplete and duplicated, under the name of each kind.
        emptied: The number of rows that are empty because they were truncated.
    """

    encoder: Encoder
    limit: LengthLimit | None = None
    layouts: Counter[str] = field(default_factory=Counter)
    ignored: Counter[str] = field(default_factory=Counter)
    lengths: list[int] = field(default_factory=list)
    samples: int = 0
    targets: int = 0
    rows: dict[str, list[int]] = field(init=False)
    emptied: int = 0
    _seen: set[bytes] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.encoder = copy.copy(self.encoder)  # the survey must not change the run's count of truncated prompts
        self.rows = {kind: [] for kind in (self.outcome, "empty", "incomplete", "duplicated")}

    @property
    def outcome(self) -> str:
        """What happens to a row that is too long."""
        return (self.limit or LengthLimit).outcome

    @classmethod
    def of_some(cls, dataset: Any, encoder: Encoder, limit: LengthLimit | None = None) -> "Survey":
        """Survey evenly spaced rows of a dataset that is not a stream."""
        dataset, count = undecoded(dataset), min(_ROWS_WITH_IMAGES if encoder.vision else _ROWS, len(dataset))
        survey = cls(encoder, limit)
        for index in (position * len(dataset) // count for position in range(count)):
            survey.add(dataset[index], index)
        return survey

    def add(self, row: Any, index: int) -> list[Sample]:
        """Count a row, and return its samples as they will be trained. A prompt for sampling has no completion."""
        encoder, truncated_before = self.encoder, self.encoder.cut
        example = encoder.read(row, index)
        samples = encoder.samples(example) if self.limit else [encoder.prompt_sample(example)]
        samples = list(map(self.limit.apply, samples)) if self.limit else samples
        status = self.limit.status(samples) if self.limit else RowStatus(False, False, INCOMPLETE in samples[0].extras)
        digest = hashlib.blake2b(repr(example.labels).encode(), digest_size=12)
        for sample in samples:
            digest.update(np.concatenate([*map(joined_keys, sample.pairs), sample.mask_array]).tobytes())
        is_left_out = status.is_truncated and self.outcome != LengthLimit.outcome
        flags = (
            status.is_truncated or encoder.cut > truncated_before,
            status.is_empty and not is_left_out,
            status.is_incomplete,
            digest.digest() in self._seen,
        )
        for rows in compress(self.rows.values(), flags):
            rows.append(index)
        self._seen.add(digest.digest())
        self.layouts[example.layout] += 1
        self.ignored.update(example.ignored)
        longest = max(each.length for sample in samples for each in sample.pairs)
        self.lengths.append(min(longest, (self.limit and self.limit.tokens) or longest))
        self.samples += len(samples)
        self.targets += sum(int(sample.mask_array.sum()) for sample in samples)
        self.emptied += status.is_truncated and status.is_empty
        return samples

    def require_signal(self) -> None:
        """Raise if truncation leaves most rows without a training signal."""
        if self.limit:
            self.limit.require_signal(self.emptied, len(self.lengths))
