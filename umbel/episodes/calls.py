"""One call of a tool, or of an environment's method: its place among the others, and its time limit."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from umbel.episodes.rules import Rules
from umbel.episodes.threads import OwnThread, TrainersThread
from umbel.episodes.tools import EnvironmentCrashError
from umbel.utils.calls import Outcome, abandon_loop, in_a_thread, is_async, lasting_loop, on_users_loop

_SECONDS_TO_ANSWER = 2.0


class Caller:
    """Makes the calls of one rollout.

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
            outcome = await _within(future, None if isinstance(thread, TrainersThread) else self._timeout)
            if outcome is None:
                return self._timed_out(EnvironmentCrashError if thread else TimeoutError)
            return await self._awaited(outcome.result) if inspect.isawaitable(outcome.result) else outcome

    async def _awaited(self, result: Awaitable[Any]) -> Outcome:
        if (outcome := await _within(on_users_loop(result), self._timeout)) is None:
            await replace_blocked_loop()
        return outcome or self._timed_out(TimeoutError)

    def _timed_out(self, kind: type[Exception]) -> Outcome:
        return Outcome(error=kind(f"The call gave no result within {self._timeout:g} s."))


async def replace_blocked_loop() -> None:
    """After a time-out. A coroutine that never yields cannot be cancelled, and would hold up all later ones."""
    loop = lasting_loop("users")
    if await _within(on_users_loop(_later(lambda: asyncio.sleep(0))), _SECONDS_TO_ANSWER) is None:
        abandon_loop(loop)


async def _later(work: Callable[[], Awaitable[Any]]) -> Any:
    """Wrong arguments then raise where any other error does."""
    return await work()


async def _within(future: Future[Outcome], timeout: float | None) -> Outcome | None:
    with suppress(TimeoutError):
        return await asyncio.wait_for(asyncio.wrap_future(future), timeout)
    return None
