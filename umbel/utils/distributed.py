"""Collectives that cannot hang: a failure on one rank is raised on all."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch.distributed as dist

T = TypeVar("T")

_ON_EVERY_RANK = "Every rank stops with this error."


@dataclass(frozen=True)
class Ranks:
    """This process among the data-parallel ones. Every rank must make the same calls in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> list[T]:
        """This rank's consecutive part of `items`."""
        return list(items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size])

    def gather(self, work: Callable[[], list[T]]) -> list[T]:
        """Run `work` on each rank, and return the results joined in the order of the ranks."""
        if self.size == 1:
            return work()
        try:
            result = work()
        except Exception as error:
            if _ON_EVERY_RANK not in getattr(error, "__notes__", ()):  # or a collective within `work` has told all
                self._exchange(_Failure(f"Rank {self.rank} failed with {type(error).__name__}: {error}"))
                error.add_note(_ON_EVERY_RANK)
            raise
        parts = self._exchange(result)
        for part in parts:
            if isinstance(part, _Failure):
                failure = RuntimeError(part.message)
                failure.add_note(_ON_EVERY_RANK)
                raise failure
        return [item for part in parts for item in part]

    def run(self, work: Callable[[], Any]) -> None:
        """Run `work` on each rank, and wait for all."""

        def without_result() -> list[None]:
            work()
            return []

        self.gather(without_result)

    def from_main(self, work: Callable[[], T]) -> T:
        """Run `work` on each rank, and return the main rank's result on all."""
        result: list[T] = []
        self.run(lambda: result.append(work()))
        if self.size > 1:
            dist.broadcast_object_list(result, src=0)
        return result[0]

    def _exchange(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value)
        return values


@dataclass
class DeferredFailure:
    """Holds an error back while other ranks wait for this one in a collective that cannot carry it."""

    ranks: Ranks
    _errors: list[Exception] = field(default_factory=list)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.ranks.size == 1:
                raise
            self._errors.append(error)

    def raise_on_every_rank(self) -> None:
        errors, self._errors = self._errors, []

        def raise_first() -> None:
            if errors:
                raise errors[0]

        self.ranks.run(raise_first)


@dataclass(frozen=True)
class _Failure:
    message: str
