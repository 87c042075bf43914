"""The threads in which synchronous tools and environments run."""

import asyncio
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager
from queue import SimpleQueue
from typing import Any, TypeAlias

from umbel.utils.calls import Outcome, caught, start_thread

_Job: TypeAlias = tuple[Callable[[], Any], Future[Outcome]]

_POLL_SECONDS = 0.02


class OwnThread:
    """A thread for one environment. A database connection or a browser may work only in the thread that created it."""

    is_stuck = False

    def __init__(self) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        start_thread(self._serve, "umbel-environment")

    def submit(self, work: Callable[[], Any]) -> Future[Outcome]:
        self._jobs.put((work, future := Future[Outcome]()))
        return future

    def stop(self) -> None:
        self._jobs.put(None)

    def _serve(self) -> None:
        for job in iter(self._jobs.get, None):
            _run(job)


class TrainersThread:
    """A queue of work from other threads, which runs when the trainer's thread calls `run_waiting`.

    Attributes:
        wake: An event that is set whenever the trainer's thread may have work to do.
    """

    is_stuck = False

    def __init__(self) -> None:
        self._jobs: SimpleQueue[_Job] = SimpleQueue()
        self.wake = threading.Event()

    def submit(self, work: Callable[[], Any]) -> Future[Outcome]:
        self._jobs.put((work, future := Future[Outcome]()))
        self.wake.set()
        return future

    def stop(self) -> None:
        """Do nothing, because the trainer's thread outlives every environment."""

    def run_waiting(self) -> None:
        while not self._jobs.empty():
            _run(self._jobs.get())


class Gate:
    """A readers-writer lock for the global random generators.

    A `reset` that uses those generators holds it exclusively, so that no tool or reward function draws from them at the
    same time. Waiting is done by polling, because both threads and coroutines use the lock.
    """

    def __init__(self) -> None:
        self._lock, self._inside, self._is_closed = threading.Lock(), 0, False

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Hold the lock in shared mode, from a background thread."""
        while not self._enter():
            time.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            self._leave()

    @asynccontextmanager
    async def shared_async(self) -> AsyncIterator[None]:
        """Hold the lock in shared mode, from a coroutine."""
        while not self._enter():
            await asyncio.sleep(_POLL_SECONDS)
        try:
            yield
        finally:
            self._leave()

    @asynccontextmanager
    async def exclusive(self) -> AsyncIterator[None]:
        """Wait for the running calls to finish, and block new calls until the `async with` block ends."""
        with self._lock:
            self._is_closed = True
        try:
            while self._inside:
                await asyncio.sleep(_POLL_SECONDS)
            yield
        finally:
            self._is_closed = False

    def _enter(self) -> bool:
        with self._lock:
            is_open = not self._is_closed
            self._inside += is_open
            return is_open

    def _leave(self) -> None:
        with self._lock:
            self._inside -= 1


def _run(job: _Job) -> None:
    work, future = job
    if future.set_running_or_notify_cancel():
        future.set_result(caught(work))
