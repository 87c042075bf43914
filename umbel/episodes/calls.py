"""One call of a tool, or of an environment's method: its place among the others, and its time limit."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any

from umbel.episodes.rules import Rules
from umbel.episodes.threads import OwnThread, TrainersThread
from umbel.episodes.tools import EnvironmentCrashError
from umbel.utils.calls import Outcome, in_a_thread, is_async, on_users_loop
from umbel.utils.timing import Timed

_LOOKS = 20  # at the clock, within a time limit


class Caller:
    """Makes the calls of all episodes under one set of rules.

    Args:
        thread: Where plain functions run. By default, each call has a thread of its own.
    """

    def __init__(self, rules: Rules, thread: TrainersThread | None) -> None:
        self._timeout, self._thread = rules.timeout, thread
        self._places = asyncio.Semaphore(rules.concurrency)

    async def __call__(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Any],
        thread: OwnThread | TrainersThread | None = None,
    ) -> Outcome:
        """`thread` is an environment's. A call that hangs there is a crash, since no later one could run."""
        thread, work = thread or self._thread, partial(function, **arguments)
        async with self._places:
            if is_async(function):
                return await self._awaited(_later(work))
            future = thread.submit(work) if thread else in_a_thread(work)
            try:
                timeout = None if isinstance(thread, TrainersThread) else self._timeout
                outcome = await asyncio.wait_for(asyncio.wrap_future(future), timeout)
            except TimeoutError:
                if isinstance(thread, OwnThread):
                    thread.is_stuck = True
                return self._timed_out(EnvironmentCrashError if thread else TimeoutError)
            return await self._awaited(outcome.result) if inspect.isawaitable(outcome.result) else outcome

    async def _awaited(self, result: Awaitable[Any]) -> Outcome:
        timed = Timed(result)
        began = timed.clock()
        outcome = await within(timed, self._timeout, lambda: timed.clock() - began)
        return outcome or self._timed_out(TimeoutError)

    def _timed_out(self, kind: type[Exception]) -> Outcome:
        return Outcome(error=kind(f"The call gave no result within {self._timeout:g} s."))


async def within(timed: Timed, timeout: float | None, seconds: Callable[[], float]) -> Outcome | None:
    """Run it on the users' loop. None if the `seconds` that count against it reach `timeout` first."""
    future = asyncio.wrap_future(on_users_loop(timed))
    try:
        while not future.done() and (timeout is None or not (timed.is_stuck(timeout) or seconds() >= timeout)):
            await asyncio.wait([future], timeout=timeout and timeout / _LOOKS)
        return future.result() if future.done() else None
    finally:
        future.cancel()


async def _later(work: Callable[[], Awaitable[Any]]) -> Any:
    """Wrong arguments then raise where any other error does."""
    return await work()
