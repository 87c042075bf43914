"""The sources of each step's data, and the placeholder data loaders that Trainer iterates instead."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Generic, TypeVar

import torch
from torch.utils.data import DataLoader, IterableDataset

from umbel.config.base import BaseConfig
from umbel.data.encoder import Encoder
from umbel.data.limit import LengthLimit
from umbel.data.rows import PLACE, NumberedRow, RowCursor, all_rows, is_stream, require_rows
from umbel.data.survey import Survey
from umbel.utils.distributed import Ranks

Data = TypeVar("Data")


class Source(ABC, Generic[Data]):
    """The supplier of the data that `plan_step` gets in each step. Every rank calls each method together.

    Attributes:
        can_save_after_error: Whether a `take` that raises leaves the source's state unchanged. If so, the trainer saves
            a checkpoint before it passes the error on.
    """

    can_save_after_error = False

    @property
    @abstractmethod
    def batches_per_epoch(self) -> int | None:
        """The number of batches in an epoch, or None for a stream."""

    @property
    def extra_batches(self) -> int:
        """The number of batches to add to a resumed run in epochs, because rows that it trained on were removed."""
        return 0

    def finished_epochs(self) -> int:
        """Return how many passes over a stream the steps so far have finished.

        Trainer's epoch ends when this number rises.
        """
        return 0

    @abstractmethod
    def take(self, version: int, batches: int) -> Data:
        """Return the data of a step with `batches` batches, for the policy that has taken `version` optimizer steps."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return the state that a resumed run needs. Under `ignore_data_skip`, the key "place" is not restored."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from the state that `state_dict` returned."""

    def for_other_batches(self, state: Mapping[str, Any], factor: Fraction) -> Mapping[str, Any] | None:
        """Convert a state for a run that splits each step into `factor` times as many batches, or return None."""
        return None


class RowSource(Source[list[Any]]):
    """The source of a dataset's rows, which are the same on every rank.

    Each row comes once in an epoch, so an epoch's last step may be short.

    Args:
        read: Maps a row and its index to the item that a step gets. By default, a step gets the row itself.
        reshuffles: If False, or under `train_sampling_strategy="sequential"`, every epoch has the first one's order.
        shuffles: If False, the rows stay in order, whatever the config says.
        recognizes_rows: As for `RowCursor`.
    """

    can_save_after_error = True  # A bad row may be found only when it is tokenized.

    def __init__(
        self,
        dataset: Any,
        args: BaseConfig,
        ranks: Ranks,
        read: Callable[[Any, int], Any] = lambda row, _: row,
        reshuffles: bool = True,
        shuffles: bool = True,
        recognizes_rows: bool = True,
    ) -> None:
        self._dataset, self._args, self._ranks, self._read, self._reshuffles = dataset, args, ranks, read, reshuffles
        self._shuffles, self._recognizes_rows = shuffles, recognizes_rows
        self.load_state_dict({})

    @property
    def batches_per_epoch(self) -> int | None:
        return None if is_stream(self._dataset) else self._batches_in(len(self._dataset))

    @property
    def extra_batches(self) -> int:
        return self._batches_in(len(self._dataset) + self._cursor.extra_rows) - self._batches_in(len(self._dataset))

    def _batches_in(self, rows: int) -> int:
        return (math.floor if self._args.dataloader_drop_last else math.ceil)(rows / self._args.global_batch_size)

    @property
    def epoch(self) -> int:
        return self._cursor.epoch

    def finished_epochs(self) -> int:
        return self._cursor.finished_epochs(self._args.global_batch_size if self._args.dataloader_drop_last else 1)

    def take(self, version: int, batches: int) -> list[Any]:
        size = self._args.global_batch_size
        with restored_on_error(self):
            for _ in range(2):  # If less than one batch is left in the epoch, it is dropped and the next epoch begins.
                rows = self.take_rows(batches * size)
                if rows := rows[: len(rows) // size * size] if self._args.dataloader_drop_last else rows:
                    return rows
            raise ValueError(f"The training set has less than one batch of {size}. Turn `dataloader_drop_last` off.")

    def take_rows(self, count: int) -> list[Any]:
        # A stream may yield different rows on each rank.
        return self._ranks.from_main(lambda: [self._read(row, index) for index, row in self._cursor.take_up_to(count)])

    def state_dict(self) -> dict[str, Any]:
        return {PLACE: self._cursor.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        seed = self._args.shuffle_seed if self._shuffles else None
        reshuffles = self._reshuffles and self._args.train_sampling_strategy != "sequential"
        self._cursor = RowCursor(self._dataset, seed, state.get(PLACE), reshuffles, self._recognizes_rows)

    def for_other_batches(self, state: Mapping[str, Any], factor: Fraction) -> Mapping[str, Any] | None:
        return None if self._args.dataloader_drop_last else state  # The batch size decides which rows are dropped.


@dataclass
class MappedStream:
    """A stream of the items that `transform` makes from a dataset's numbered rows."""

    rows: Any
    transform: Callable[[Iterator[NumberedRow]], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.transform(enumerate(all_rows(self.rows)))

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.rows, "set_epoch"):
            self.rows.set_epoch(epoch)


@contextmanager
def restored_on_error(part: Any) -> Iterator[None]:
    """Restore the state of `part` if the block raises. Its `state_dict` is called every time, so it must be cheap."""
    state = part.state_dict()
    try:
        yield
    except Exception:
        part.load_state_dict(state)
        raise


def named_datasets(eval_dataset: Any) -> Mapping[str, Any]:
    if eval_dataset is None:
        return {}
    return eval_dataset if isinstance(eval_dataset, Mapping) else {"eval_dataset": eval_dataset}


def numbered_rows(dataset: Any, ranks: Ranks) -> list[NumberedRow]:
    """Return all the rows of an evaluation set with their indices. Every rank gets the main rank's rows."""
    if not (rows := [] if dataset is None else ranks.from_main(lambda: list(enumerate(all_rows(dataset))))):
        raise ValueError("There is nothing to evaluate on. Pass an `eval_dataset` with at least one row.")
    return rows


def check_train_dataset(dataset: Any, args: BaseConfig, rows_needed: int = 1) -> None:
    if isinstance(dataset, Mapping | str):
        raise TypeError(
            f"`train_dataset` is a {type(dataset).__name__}. Pass the rows themselves: one split of a loaded "
            "dataset, such as `dataset['train']`, or a list of dicts."
        )
    if dataset is not None and not is_stream(dataset):
        require_rows(len(dataset), rows_needed)
    elif dataset is not None and args.max_steps <= 0:
        raise ValueError("A streamed training set has no length to count epochs by. Set `max_steps`.")


def survey_of(dataset: Any, encoder: Encoder, limit: LengthLimit) -> Survey | None:
    """Encode some of the training rows, and raise if `max_length` leaves most of them no tokens to train on."""
    if dataset is None or is_stream(dataset):
        return None
    survey = Survey.of_some(dataset, encoder, limit)
    survey.require_signal()
    return survey


def check_rows(train_dataset: Any, eval_dataset: Any, check: Callable[[Iterable[Any]], None]) -> None:
    """Check the datasets before any model runs, with a `check` that raises on a bad row.

    Streams are skipped, because their rows are checked as they arrive.
    """
    for name, dataset in [("train_dataset", train_dataset), *named_datasets(eval_dataset).items()]:
        if dataset is None or is_stream(dataset):
            continue
        try:
            check(all_rows(dataset))
        except Exception as error:
            error.add_note(f"The row is in {name!r}.")
            raise


class _Endless(IterableDataset[int]):
    def __iter__(self) -> Iterator[int]:
        return itertools.count()


def counting_loader(batches: int | None) -> DataLoader[int]:
    """Return a loader that yields 1 for each batch of an epoch, or endlessly if `batches` is None."""
    source: Any = _Endless() if batches is None else range(batches)
    # With its own generator, the loader draws nothing from the global one when an epoch starts.
    return DataLoader(source, collate_fn=len, generator=torch.Generator())


def row_loader(rows: list[NumberedRow], batch_size: int) -> DataLoader[Any]:
    return DataLoader(rows, batch_size=batch_size, collate_fn=list, generator=torch.Generator())  # type: ignore[arg-type]


def token_counts(tokens: int) -> dict[str, Any]:
    """Return dummy inputs of `tokens` elements, from whose size Trainer counts a step's tokens and FLOPs."""
    return dict.fromkeys(("input_ids", "attention_mask"), torch.ones((), dtype=torch.long).expand(tokens))
