"""Episodes run as coroutines in a thread of their own, while the trainer's thread advances the model for them."""

import asyncio
import logging
import time
from collections.abc import Coroutine, Sequence
from concurrent.futures import wait
from typing import Any

from umbel.episodes.threads import TrainersThread
from umbel.generation import Request
from umbel.generation.stream import Stream
from umbel.types import Completion
from umbel.utils.calls import lasting_loop

logger = logging.getLogger(__name__)

_FIRST_PATIENCE = 0.25  # so that a group's first turns share one prefill
_POLL_SECONDS, _REPORT_SECONDS, _CLEAN_UP_SECONDS = 0.02, 60.0, 5.0


class Driver:
    """Nothing here is a collective, so ranks may take any number of turns."""

    def __init__(self, thread: TrainersThread) -> None:
        self._thread = thread
        self._stream: Stream | None = None
        self._running = 0
        self._arrivals: list[float] = []  # of the requests since the last step
        self._errors: list[BaseException] = []

    async def sample(self, request: Request) -> Completion:
        """The back end's error ends the run, whoever catches it on the way."""
        assert self._stream
        try:
            future = self._stream.submit(request)
            self._arrivals.append(time.monotonic())
            self._thread.wake.set()
            return await asyncio.wrap_future(future)
        except Exception as error:
            self._errors.append(error)
            raise

    def run(self, coroutines: Sequence[Coroutine[Any, Any, None]], stream: Stream | None = None) -> None:
        """Until all have ended, or one raises. Only with a `stream` may they `sample`."""
        self._stream, self._running = stream, len(coroutines)
        loop, wake = lasting_loop("episodes"), self._thread.wake
        tasks: list[asyncio.Task[None]] = []

        async def run_all() -> None:
            tasks.extend(loop.create_task(self._counted(each)) for each in coroutines)

        asyncio.run_coroutine_threadsafe(run_all(), loop).result()
        try:
            self._advance()
        finally:
            if self._running:
                wait([asyncio.run_coroutine_threadsafe(_cancel(tasks), loop)], _CLEAN_UP_SECONDS)
            wake.clear()

    def _advance(self) -> None:
        stream, wake = self._stream, self._thread.wake
        patience, last_work = _FIRST_PATIENCE, time.monotonic()
        while self._running and not self._errors:
            wake.clear()
            self._thread.run_waiting()
            now = time.monotonic()
            count = len(self._arrivals)
            # A back end that works in batches gains from a short wait for the episodes that are still in their tools.
            if stream and not (0 < count < self._running and now - self._arrivals[0] < patience):
                del self._arrivals[:count]
                if stream.step():
                    patience, last_work = stream.patience, time.monotonic()
                    continue
            if now - last_work > _REPORT_SECONDS:
                logger.warning("%d episodes are still waiting for their tools.", self._running)
                last_work = now
            wake.wait(_POLL_SECONDS)
        if self._errors:
            raise self._errors[0]

    async def _counted(self, coroutine: Coroutine[Any, Any, None]) -> None:
        try:
            await coroutine
        except Exception as error:
            self._errors.append(error)
        finally:
            self._running -= 1
            self._thread.wake.set()


async def _cancel(tasks: list[asyncio.Task[None]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
