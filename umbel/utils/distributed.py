"""Collectives that do not hang on errors, because a failure on one rank is raised on all ranks."""

import atexit
import pickle
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

T = TypeVar("T")

_ON_EVERY_RANK = "Every rank stops with this error."
_ENDS_THE_LAUNCH = "The other ranks are waiting for this one's weights, so the launcher must end them."
_CPU = torch.device("cpu")
_GROUPS: dict[tuple[Any, Hashable], Any] = {}


@dataclass(frozen=True)
class Ranks:
    """All the ranks of a run, as seen from this process. Every rank must make the same calls in the same order.

    Objects are exchanged through a gloo group, so that no exchange waits for a GPU or uses GPU memory.

    Attributes:
        timeout: The seconds that a rank waits for the others to finish their work. By default, 30 minutes.
    """

    rank: int = 0
    size: int = 1
    device: torch.device = _CPU
    timeout: float | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share(self, items: Sequence[T]) -> list[T]:
        """Return this rank's contiguous slice of `items`."""
        return list(items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size])

    def gather(self, work: Callable[[], list[T]]) -> list[T]:
        """Run `work` on each rank, and return the results concatenated in rank order."""
        if self.size == 1:
            return work()
        try:
            result = work()
        except Exception as error:
            # A collective inside `work` may already have notified all ranks, or found that it cannot notify them.
            if not {_ON_EVERY_RANK, _ENDS_THE_LAUNCH} & set(getattr(error, "__notes__", ())):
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

    def run(self, work: Callable[[], T]) -> T:
        """Run `work` on each rank, wait for all, and return this rank's result."""
        result: list[T] = []

        def keep_result() -> list[None]:
            result.append(work())
            return []

        self.gather(keep_result)
        return result[0]

    def from_main(self, work: Callable[[], T]) -> T:
        """Run `work` on each rank, and return the main rank's result on all."""
        result = [self.run(work)]
        if self.size > 1:
            dist.broadcast_object_list(result, src=0, group=self._group)
        return result[0]

    def all_raised(self, error: Exception) -> bool:
        """Return whether every rank raised from the same collective, so that further collectives are still safe."""
        return self.size == 1 or _ON_EVERY_RANK in getattr(error, "__notes__", ())

    def send(self, parcels: Sequence[T]) -> list[T]:
        """Run an all-to-all exchange: send `parcels[i]` to rank i, and return what each rank sent to this one."""
        if self.size == 1:
            return list(parcels)
        packed = self.run(lambda: [pickle.dumps(None if to == self.rank else each) for to, each in enumerate(parcels)])
        outgoing = list(map(len, packed))
        incoming = [sizes[self.rank] for sizes in self.gather(lambda: [outgoing])]
        sent = torch.frombuffer(bytearray().join(packed), dtype=torch.uint8)
        dist.all_to_all_single(received := sent.new_empty(sum(incoming)), sent, incoming, outgoing, self._group)
        parts = np.split(received.numpy(), np.cumsum(incoming[:-1]))
        return [parcels[rank] if rank == self.rank else pickle.loads(part.data) for rank, part in enumerate(parts)]

    @contextmanager
    def sharing_weights(self) -> Iterator[None]:
        """Wrap the passes of a sharded model, and mark any error as one that the other ranks cannot be told of."""
        try:
            yield
        except Exception as error:
            if self.size > 1:
                error.add_note(_ENDS_THE_LAUNCH)
            raise

    def _exchange(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, self._group)
        return values

    @property
    def _group(self) -> Any:
        timeout = timedelta(seconds=self.timeout) if self.timeout else None
        return lasting_group(timeout, partial(dist.new_group, backend="gloo", timeout=timeout))


def lasting_group(name: Hashable, make: Callable[[], Any]) -> Any:
    """Return the named process group of the current default group. All ranks make it together on first use."""
    try:
        if (key := (dist.group.WORLD, name)) not in _GROUPS:
            _GROUPS[key] = make()
    except RuntimeError as error:
        error.add_note(
            "The ranks could not connect through gloo. On several machines, set GLOO_SOCKET_IFNAME to the network "
            "interface by which they reach each other, such as eth0."
        )
        raise
    return _GROUPS[key]


@atexit.register
def _close_groups() -> None:
    """Join gloo's threads now. One that frees a tensor while the interpreter shuts down would abort the process.

    NCCL's groups stay open. Closing one can wait for ranks that are still in a collective, and so keep a rank that has
    failed from exiting.
    """
    while _GROUPS:
        (world, _), group = _GROUPS.popitem()
        is_open = world is dist.group.WORLD and group is not world  # otherwise it goes together with its default group
        if is_open and "nccl" not in dist.get_backend(group):
            dist.destroy_process_group(group)


@dataclass
class DeferredFailure:
    """A holder that delays an error while other ranks wait for this one in a collective that cannot propagate it."""

    ranks: Ranks
    _errors: list[Exception] = field(default_factory=list)

    @contextmanager
    def deferred(self, but: tuple[type[Exception], ...] = ()) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.ranks.size == 1 or isinstance(error, but):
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
