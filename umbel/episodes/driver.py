"""The driver, which runs episodes as coroutines in a background thread while the trainer's thread steps the model."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from umbel.episodes.threads import TrainersThread
from umbel.generation import Request
from umbel.generation.stream import Stream
from umbel.types import Completion
from umbel.utils.calls import lasting_loop, start_thread

logger = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_PATIENCE = 0.25  # seconds to wait, so that a group's first turns share one prefill
_POLL_SECONDS, _REPORT_SECONDS = 0.02, 60.0


class Driver:
    """The runner of episodes and of the stream that samples their turns.

    It calls no collectives, so ranks may take different numbers of turns. An error in any episode's coroutine ends all
    episodes.

    Attributes:
        busy_seconds: The total time of the stream's steps that had work to do.
    """

    def __init__(self, thread: TrainersThread, stream: Stream | None = None) -> None:
        self._thread, self._stream = thread, stream
        self._running: set[Future[Any]] = set()
        self._arrivals: list[float] = []  # the arrival times of the requests since the last step
        self._errors: list[BaseException] = []
        self._patience, self._steps_itself, self._is_stopped = _FIRST_PATIENCE, False, False
        self.busy_seconds = 0.0

    def submit(self, request: Request) -> Future[Completion]:
        assert self._stream
        future = self._stream.submit(request)
        self._arrivals.append(time.monotonic())
        self._thread.wake.set()
        return future

    async def sample(self, request: Request) -> Completion:
        """Sample a completion. An error of the generation backend ends the run, even if a caller catches it."""
        try:
            return await asyncio.wrap_future(self.submit(request))
        except Exception as error:
            self._errors.append(error)
            raise

    def start(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        future = asyncio.run_coroutine_threadsafe(coroutine, lasting_loop("episodes"))
        self._running.add(future)
        future.add_done_callback(self._on_end)
        return future

    def wait(self, futures: Iterable[Future[Any]], what: str = "episodes") -> None:
        """Step the stream and run the calls that need this thread, until all of `futures` are done."""
        pending, wake, last_work = list(futures), self._thread.wake, time.monotonic()
        for future in pending:
            future.add_done_callback(lambda _: wake.set())
        while not self._errors:
            wake.clear()
            while pending and pending[-1].done():
                pending.pop().result()
            if not pending:
                return
            self._thread.run_waiting()
            if self._is_step_due() and self._step():
                last_work = time.monotonic()
            elif not wake.wait(_POLL_SECONDS) and time.monotonic() - last_work > _REPORT_SECONDS:
                logger.warning("Still waiting for %d %s.", sum(not each.done() for each in pending), what)
                last_work = time.monotonic()
        raise self._errors[0]

    def step_in_background(self) -> None:
        """Step the stream in a new thread until `stop`, so that vLLM servers keep sampling while the model trains."""

        def keep_stepping() -> None:
            try:
                while not self._is_stopped:
                    if not self._step():
                        time.sleep(_POLL_SECONDS)
            except Exception as error:
                self._errors.append(error)

        self._steps_itself = True
        start_thread(keep_stepping, "umbel-stream")

    def stop(self) -> None:
        """Cancel the coroutines that are still running."""
        self._is_stopped = True
        for future in list(self._running):
            future.cancel()

    def _is_step_due(self) -> bool:
        """Return whether to step now. For larger batches, wait briefly for episodes that are still calling tools."""
        if self._stream is None or self._steps_itself:
            return False
        some_are_missing = 0 < len(self._arrivals) < len(self._running)
        return not some_are_missing or time.monotonic() - self._arrivals[0] >= self._patience

    def _step(self) -> bool:
        assert self._stream
        began = time.monotonic()
        self._arrivals.clear()
        if had_work := self._stream.step():
            self._patience = self._stream.patience
            self.busy_seconds += time.monotonic() - began
        return had_work

    def _on_end(self, future: Future[Any]) -> None:
        self._running.discard(future)
        if not future.cancelled() and (error := future.exception()):
            self._errors.append(error)
        self._thread.wake.set()
