"""Iterating over a dataset or a stream in an order that depends only on the seed."""

import hashlib
import json
import os
import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch.utils.data import IterableDataset

from umbel.data.images import undecoded
from umbel.data.reader import Example
from umbel.utils.seeds import derive_seed, seeded

NumberedRow: TypeAlias = tuple[int, Any]
Digest: TypeAlias = Callable[[Any], int]

PLACE = "place"  # the key under which a state dict stores the position in the data

_STREAM_SHUFFLE_ROWS = 1000
_SAMPLED_ROWS = 256  # enough to tell two datasets apart, and quick at any size
_CHECKED_ROWS = 4096
_MAX_DIGESTS = 2**24  # at 8 bytes each, in every checkpoint


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))


def all_rows(dataset: Any) -> Iterator[Any]:
    if is_stream(dataset) or hasattr(dataset, "__iter__"):
        return iter(undecoded(dataset))
    return (dataset[index] for index in range(len(dataset)))


def sampled_rows(dataset: Any) -> list[Any]:
    """Return evenly spaced rows of a dataset that has a length."""
    dataset = undecoded(dataset)
    return [dataset[index] for index in range(0, len(dataset), len(dataset) // _SAMPLED_ROWS + 1)]


def short_repr(value: Any) -> str:
    """Return a short fingerprint of a value that JSON cannot encode.

    An image from a file is identified by its name and size, so it does not have to be decoded.
    """
    if isinstance(value, Image.Image):
        value = f"{getattr(value, 'filename', '')} {value.size}" if value.format else value.tobytes()
    if isinstance(value, str | bytes | Path):
        return hashlib.blake2b(value if isinstance(value, bytes) else os.fsencode(value), digest_size=4).hexdigest()
    return type(value).__name__


def require_rows(available: int, needed: int) -> None:
    if not available:
        raise ValueError("The training set is empty. Check the file, the split and any filter.")
    if available < needed:
        raise ValueError(
            f"The training set has {available} rows, but one rollout needs {needed} prompts (`generation_batch_size` "
            "/ `num_generations`). Add rows, lower the batch size or raise `num_generations`."
        )


class RowCursor:
    """A resumable cursor that iterates over a dataset for any number of epochs.

    It keeps a digest of each row that it has returned in the current epoch. If rows were removed, added or reordered
    before a run resumes, the epoch continues with the rows that have not been returned yet.

    Args:
        seed: Each epoch is shuffled with this seed and the epoch number. None keeps the original order.
        reshuffles: If False, every epoch has the order of the first.
        state: The result of `state_dict`, to resume from.
        recognizes_rows: If False, the cursor keeps no digests and resumes by position alone.
        order: A function that returns the row indices of an epoch, in place of the shuffled ones.
    """

    def __init__(
        self,
        dataset: Any,
        seed: int | None,
        state: Any = None,
        reshuffles: bool = True,
        recognizes_rows: bool = True,
        order: Callable[[int], list[int]] | None = None,
    ) -> None:
        self._dataset, self._own_order = undecoded(dataset), order
        self._seed, self._reshuffles, self._recognizes_rows = seed, reshuffles, recognizes_rows
        state = state or {}
        self.epoch, self.offset = state.get("cursor", (0, 0))
        self._digests: NDArray[np.int64] = np.array(state.get("digests", ()), np.int64)
        self._known, self._length = len(self._digests), state.get("rows")
        self._columns: set[str] = set(state.get("columns", ()))
        self._first_columns = frozenset(self._columns)
        self._earlier_rows = state.get("earlier_rows", 0)
        if self.epoch and "earlier_rows" not in state and not is_stream(dataset):
            self._earlier_rows = self.epoch * len(dataset)
        self._rows = self._rest_of_epoch()
        self._peeked: list[NumberedRow] = []
        self._error: Exception | None = None

    @property
    def position(self) -> tuple[int, int]:
        return self.epoch, self.offset

    def state_dict(self) -> dict[str, Any]:
        digests = self._digests[: self._known]
        digests.flags.writeable = False  # later digests are written past the end of this view, so it needs no copy
        state = {"cursor": self.position, "digests": digests, "rows": self._length}
        return state | {"columns": sorted(self._columns), "earlier_rows": self._earlier_rows}

    @property
    def extra_rows(self) -> int:
        """The number of rows in the epochs so far, minus the number they would have with the current dataset."""
        return (
            0 if is_stream(self._dataset) else self._earlier_rows + self._removed_rows - self.epoch * len(self._dataset)
        )

    @cached_property
    def _removed_rows(self) -> int:
        """The number of rows that were returned in this epoch and are no longer in the dataset."""
        if not self.rows_have_moved:
            return 0
        with seeded(0):
            present = Counter(map(self._digest, all_rows(self._dataset)))
        return (Counter(self._digests[: self._known].tolist()) - present).total()

    @cached_property
    def rows_have_moved(self) -> bool:
        """Whether the epoch of a sized dataset no longer starts with the rows that were already returned."""
        if is_stream(self._dataset) or not self.offset or self._known != self.offset:
            return False
        if self._length != len(self._dataset):
            return True
        given, order = self._digests[: self._known], self._order()
        with seeded(0):  # a dataset's transform may draw random numbers
            positions = range(0, self.offset, self.offset // _CHECKED_ROWS + 1)
            if all(self._digest(self._dataset[order[position]]) == given[position] for position in positions):
                return False
            # If rows were only edited in place, their positions are still valid.
            now = [self._digest(self._dataset[index]) for index in order]
            return not {old for old, new in zip(given.tolist(), now, strict=False) if old != new}.isdisjoint(now)

    def take(self, count: int) -> list[NumberedRow]:
        """Return the next `count` rows. An epoch's incomplete last batch is skipped, so no batch repeats a row."""
        rows = self._next(count)
        if len(rows) < count:
            seen = self.offset + len(rows)
            self._earlier_rows += 0 if is_stream(self._dataset) else len(self._dataset) + self._removed_rows
            self._removed_rows, self._columns, self._first_columns = 0, set(), frozenset()
            self.epoch, self.offset, self._known, self._digests = self.epoch + 1, 0, 0, np.zeros(0, np.int64)
            self._rows = self._rest_of_epoch()
            rows = self._next(count)
            require_rows(min(seen, count), count)
            if len(rows) < count:
                raise ValueError(
                    f"The training stream ended after {seen} rows and could not be read again. Lower `max_steps`, or "
                    "pass a stream that starts afresh each time it is iterated, such as a `datasets.IterableDataset`."
                )
        return self._mark_returned(rows)

    def take_up_to(self, count: int) -> list[NumberedRow]:
        """Return the next `count` rows, or as many as are left in this epoch."""
        return self._more(count) or self.take(1) + self._more(count - 1)

    def finished_epochs(self, needed: int) -> int:
        """Return the number of finished epochs, including this one if it has fewer than `needed` rows left."""
        try:
            self._peeked += islice(self._rows, max(needed - len(self._peeked), 0))
        except Exception as error:  # the next step raises it, after saving the run
            self._error = error
        return self.epoch + (len(self._peeked) < needed and self._error is None)

    def _next(self, count: int) -> list[NumberedRow]:
        if self._error:
            raise self._error
        rows, self._peeked = self._peeked[:count], self._peeked[count:]
        return rows + list(islice(self._rows, count - len(rows)))

    def _more(self, count: int) -> list[NumberedRow]:
        return self._mark_returned(self._next(count))

    def _mark_returned(self, rows: list[NumberedRow]) -> list[NumberedRow]:
        end = self.offset + len(rows)
        if self._recognizes_rows and self._known == self.offset and end <= _MAX_DIGESTS:
            if end > len(self._digests):
                self._digests = np.resize(self._digests, 2 * end)
            self._digests[self.offset : end], self._known = [self._digest(row) for _, row in rows], end
            self._columns.update(() if self._first_columns else (name for _, row in rows for name in _columns_of(row)))
        self.offset = end
        return rows

    def _digest(self, row: Any) -> int:
        """Hash a row, ignoring any columns that were added after the epoch began."""
        if self._first_columns and (added := _columns_of(row) - self._first_columns):
            kept = {name: value for name, value in getattr(row, "columns", row).items() if name not in added}
            row = [kept, row.labels] if isinstance(row, Example) else kept
        return row_digest(row)

    def _shuffler(self) -> random.Random | None:
        return None if self._seed is None else random.Random(derive_seed(self._seed, self.epoch * self._reshuffles))

    def _order(self) -> list[int]:
        if self._own_order:
            return self._own_order(self.epoch)
        order = list(range(len(self._dataset)))
        if shuffler := self._shuffler():
            shuffler.shuffle(order)
        return order

    def _rest_of_epoch(self) -> Iterator[NumberedRow]:
        given = self._digests[: self._known].tolist()
        if is_stream(self._dataset):
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(self.epoch * self._reshuffles)
            rows: Iterator[NumberedRow] = enumerate(self._dataset)
            rows = _shuffled(rows, shuffler) if (shuffler := self._shuffler()) else rows
            is_known = len(given) == self.offset
            yield from _stream_after(rows, given, self._digest) if is_known else islice(rows, self.offset, None)
        elif self.offset and (self._removed_rows or self.rows_have_moved):  # both are cached before any row is returned
            self._length = -1  # positions are invalid for the rest of this epoch, even after another resume
            yield from _without(
                ((index, self._dataset[index]) for index in self._order()), Counter(given), self._digest
            )
        else:
            self._length, self._removed_rows = len(self._dataset), 0
            yield from ((index, self._dataset[index]) for index in self._order()[self.offset :])


def _stream_after(rows: Iterator[NumberedRow], given: list[int], digest_of: Digest) -> Iterator[NumberedRow]:
    """Replay a stream up to its saved position. If its rows have moved, skip those that were already returned."""
    left, have_moved, passed_over = Counter(given), False, list[NumberedRow]()
    for expected, row in zip(given, rows, strict=False):
        if left[digest := digest_of(row[1])]:
            left[digest] -= 1
            have_moved |= digest != expected
        elif len(passed_over) < 10 * _STREAM_SHUFFLE_ROWS:
            passed_over.append(row)
    yield from passed_over if have_moved else ()
    yield from _without(rows, +left, digest_of) if have_moved else rows


def _without(rows: Iterable[NumberedRow], digests: Counter[int], digest_of: Digest) -> Iterator[NumberedRow]:
    for row in rows:
        if digests[digest := digest_of(row[1])]:
            digests[digest] -= 1
        else:
            yield row


def _columns_of(row: Any) -> set[str]:
    columns = row.columns if isinstance(row, Example) else row
    return {name for name in columns if isinstance(name, str)} if isinstance(columns, Mapping) else set()


def row_digest(row: Any) -> int:
    """Return a 64-bit hash of a row's content."""

    def encode(value: Any) -> Any:
        if isinstance(value, Example):
            return [dict(value.columns), value.labels]
        return value.tolist() if hasattr(value, "tolist") else short_repr(value)

    try:
        text = json.dumps(row, default=encode, skipkeys=True)
    except (RecursionError, ValueError):  # the reader refuses such a row, and says why
        text = ""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), signed=True)


def _shuffled(rows: Iterable[NumberedRow], shuffler: random.Random) -> Iterator[NumberedRow]:
    """Shuffle one block at a time, so that a stream that fits in one block gets the same order as a list."""
    source = iter(rows)
    while block := list(islice(source, _STREAM_SHUFFLE_ROWS)):
        shuffler.shuffle(block)
        yield from block
