"""Where plain tools and environments run."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeAlias

from umbel.utils.calls import Outcome, caught, start_thread

_Job: TypeAlias = tuple[Callable[[], Any], Future[Outcome]]


class OwnThread:
    """One for each environment, since a database connection or a browser may serve only the thread that made it."""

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
    """Work from other threads waits until the trainer's calls `run_waiting`.

    Attributes:
        wake: Set whenever the trainer's thread may have something to do.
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
        """It outlives any environment."""

    def run_waiting(self) -> None:
        while not self._jobs.empty():
            _run(self._jobs.get())


def _run(job: _Job) -> None:
    work, future = job
    if future.set_running_or_notify_cancel():
        future.set_result(caught(work))
