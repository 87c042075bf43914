"""Reading a data set, sized or streamed, in an order that depends on the seed alone."""

import random
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeAlias

from torch.utils.data import IterableDataset

from umbel.data.images import undecoded
from umbel.utils.seeds import derive_seed

NumberedRow: TypeAlias = tuple[int, Any]

_STREAM_SHUFFLE_ROWS = 1000


def is_stream(dataset: Any) -> bool:
    return isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__"))


def all_rows(dataset: Any) -> Iterator[Any]:
    if is_stream(dataset) or hasattr(dataset, "__iter__"):
        return iter(undecoded(dataset))
    return (dataset[index] for index in range(len(dataset)))


def require_rows(available: int, needed: int) -> None:
    if not available:
        raise ValueError("The training set is empty. Check the file, the split and any filter.")
    if available < needed:
        raise ValueError(
            f"The training set has {available} rows, but one rollout needs {needed} prompts (`generation_batch_size` "
            "/ `num_generations`). Add rows, lower the batch size or raise `num_generations`."
        )


class RowCursor:
    """Passes over a data set without end. Its whole state is `(epoch, offset)`.

    Args:
        seed: Each pass is shuffled by this and its number. None keeps the order.
        reshuffles: If not, every pass has the order of the first.
    """

    def __init__(
        self, dataset: Any, seed: int | None, epoch: int = 0, offset: int = 0, reshuffles: bool = True
    ) -> None:
        self._dataset = undecoded(dataset)
        self._seed = seed
        self._reshuffles = reshuffles
        self.epoch = epoch
        self.offset = offset
        self._rows = self._rest_of_pass()
        self._peeked: list[NumberedRow] = []
        self._error: Exception | None = None

    @property
    def position(self) -> tuple[int, int]:
        return self.epoch, self.offset

    def take(self, count: int) -> list[NumberedRow]:
        """The next rows. Too few left at the end of a pass are skipped, so no row comes twice in one batch."""
        rows = self._next(count)
        if len(rows) < count:
            seen = self.offset + len(rows)
            self.epoch, self.offset = self.epoch + 1, 0
            self._rows = self._rest_of_pass()
            rows = self._next(count)
            require_rows(min(seen, count), count)
            if len(rows) < count:
                raise ValueError(
                    f"The training stream ended after {seen} rows and could not be read again. Lower `max_steps`, or "
                    "pass a stream that starts afresh each time it is iterated, such as a `datasets.IterableDataset`."
                )
        self.offset += count
        return rows

    def take_up_to(self, count: int) -> list[NumberedRow]:
        """The next rows, or as many as are left in this pass."""
        return self._more(count) or self.take(1) + self._more(count - 1)

    def finished_epochs(self, needed: int) -> int:
        """Return the passes that are over, counting this one if it has fewer than `needed` rows left."""
        try:
            self._peeked += islice(self._rows, max(needed - len(self._peeked), 0))
        except Exception as error:  # it belongs to the next step, which saves the run before it raises
            self._error = error
        return self.epoch + (len(self._peeked) < needed and self._error is None)

    def _next(self, count: int) -> list[NumberedRow]:
        if self._error:
            raise self._error
        rows, self._peeked = self._peeked[:count], self._peeked[count:]
        return rows + list(islice(self._rows, count - len(rows)))

    def _more(self, count: int) -> list[NumberedRow]:
        rows = self._next(count)
        self.offset += len(rows)
        return rows

    def _rest_of_pass(self) -> Iterator[NumberedRow]:
        epoch = self.epoch if self._reshuffles else 0
        shuffler = None if self._seed is None else random.Random(derive_seed(self._seed, epoch))
        if is_stream(self._dataset):
            if hasattr(self._dataset, "set_epoch"):
                self._dataset.set_epoch(epoch)
            rows = enumerate(self._dataset)
            yield from islice(_shuffled(rows, shuffler) if shuffler else rows, self.offset, None)
            return
        order = list(range(len(self._dataset)))
        if shuffler:
            shuffler.shuffle(order)
        yield from ((index, self._dataset[index]) for index in order[self.offset :])


def _shuffled(rows: Iterable[NumberedRow], shuffler: random.Random) -> Iterator[NumberedRow]:
    """Shuffle a block at a time, so that a stream no longer than a block comes in the same order as a list."""
    source = iter(rows)
    while block := list(islice(source, _STREAM_SHUFFLE_ROWS)):
        shuffler.shuffle(block)
        yield from block
