"""Calls of tools and environment methods, with their concurrency limits and time limits."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from umbel.episodes.rules import Rules
from umbel.episodes.threads import Gate, OwnThread, TrainersThread
from umbel.rewards.calls import POLLS_PER_TIMEOUT, timeout_error
from umbel.rewards.workers import Workers
from umbel.utils.calls import SECONDS_TO_UNWIND, Interruptible, Outcome, in_a_thread, is_async, on_users_loop
from umbel.utils.timing import Timed

_ASYNC_CALLS_AT_ONCE = 64


class EnvironmentTimeoutError(TimeoutError):
    """The error for a synchronous environment method that timed out. The instance cannot take another call."""


class Caller:
    """The executor of the tool and environment calls of all episodes that have the same rules.

    Synchronous functions run one at a time unless the rules allow more, because they may share state such as
    `sys.stdout`.

    Args:
        thread: The thread in which synchronous functions run. If it is None, each call gets a new thread.
        workers: The worker processes, for the functions that were added to them.
    """

    def __init__(self, rules: Rules, thread: TrainersThread | None, gate: Gate, workers: Workers | None = None) -> None:
        self._timeout, self._thread, self._gate = rules.timeout, thread, gate
        self._async_semaphore = asyncio.Semaphore(rules.concurrency or _ASYNC_CALLS_AT_ONCE)
        self._sync_semaphore = self._async_semaphore if rules.concurrency else asyncio.Semaphore(1)
        self._workers = workers
        self._worker_semaphore = (
            asyncio.Semaphore(workers.size) if workers and not rules.concurrency else self._async_semaphore
        )

    async def __call__(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Any],
        thread: OwnThread | TrainersThread | None = None,
        holds_gate: bool = False,
    ) -> Outcome:
        """Call the function. Time spent waiting in the queue does not count toward its time limit.

        Args:
            thread: The thread of the environment that the function belongs to.
            holds_gate: Whether the caller already holds the gate exclusively.
        """
        work = partial(function, **arguments)
        async with nullcontext() if holds_gate else self._gate.shared_async():
            if self._workers and function in self._workers:
                in_worker = partial(self._workers.call, function, arguments, self._timeout, self._timeout_message())
                async with self._worker_semaphore:
                    outcome = await asyncio.wrap_future(in_a_thread(in_worker))
                return outcome if outcome.error else outcome.result
            if not is_async(function):
                async with self._sync_semaphore:
                    outcome = await self._run(Interruptible(work), thread or self._thread)
                if not inspect.isawaitable(outcome.result):
                    return outcome
            async with self._async_semaphore:
                timed = Timed(_deferred(work) if is_async(function) else outcome.result)
                began = timed.clock()
                return await within(timed, self._timeout, lambda: timed.clock() - began, self._timeout_message)

    async def _run(self, work: Interruptible, thread: OwnThread | TrainersThread | None) -> Outcome:
        future = asyncio.wrap_future(thread.submit(work) if thread else in_a_thread(work))
        try:
            await asyncio.wait([future], timeout=None if isinstance(thread, TrainersThread) else self._timeout)
            if future.done():
                return future.result()
            work.interrupt()
            await asyncio.wait([future], timeout=SECONDS_TO_UNWIND)
            if isinstance(thread, OwnThread):
                thread.is_stuck = not future.done()
            return Outcome(error=(EnvironmentTimeoutError if thread else TimeoutError)(self._timeout_message()))
        finally:
            future.cancel()

    def _timeout_message(self) -> str:
        return f"The call gave no result within {self._timeout or 0:g} s."


async def within(
    timed: Timed, timeout: float | None, seconds: Callable[[], float], message: Callable[[], str]
) -> Outcome:
    """Run `timed` on the event loop for user code. It fails with `message()` once `seconds()` reaches `timeout`."""
    future = asyncio.wrap_future(on_users_loop(timed))
    try:
        while not future.done() and (timeout is None or not (timed.is_stuck(timeout) or seconds() >= timeout)):
            await asyncio.wait([future], timeout=timeout and timeout / POLLS_PER_TIMEOUT)
        return future.result() if future.done() else Outcome(error=timeout_error(timed, message()))
    finally:
        future.cancel()


async def _deferred(work: Callable[[], Awaitable[Any]]) -> Any:
    """Call `work` inside a coroutine, so that wrong arguments raise in the same place as any other error."""
    return await work()
