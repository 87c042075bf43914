"""One call of a tool, or of an environment's method: its place among the others, and its time limit."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

from umbel.episodes.rules import Rules
from umbel.episodes.threads import Gate, OwnThread, TrainersThread
from umbel.rewards.calls import timeout_error
from umbel.utils.calls import SECONDS_TO_UNWIND, Interruptible, Outcome, in_a_thread, is_async, on_users_loop
from umbel.utils.timing import Timed

_LOOKS = 20  # at the clock, within a time limit
_ASYNC_CALLS_AT_ONCE = 64


class EnvironmentTimeoutError(TimeoutError):
    """A plain method of an environment passed its time limit, so the instance cannot take another call."""


class Caller:
    """Makes the calls of all episodes under one set of rules.

    Plain functions run one at a time unless the rules allow more, because they may share state such as `sys.stdout`.

    Args:
        thread: Where plain functions run. By default, each call has a thread of its own.
    """

    def __init__(self, rules: Rules, thread: TrainersThread | None, gate: Gate) -> None:
        self._timeout, self._thread, self._gate = rules.timeout, thread, gate
        self._async_places = asyncio.Semaphore(rules.concurrency or _ASYNC_CALLS_AT_ONCE)
        self._plain_places = self._async_places if rules.concurrency else asyncio.Semaphore(1)

    async def __call__(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Any],
        thread: OwnThread | TrainersThread | None = None,
        holds_gate: bool = False,
    ) -> Outcome:
        """Call the function. The time that it waits for its turn does not count towards its limit.

        Args:
            thread: The thread of the environment that the function belongs to.
            holds_gate: Whether the caller has the gate to itself.
        """
        work = partial(function, **arguments)
        async with nullcontext() if holds_gate else self._gate.shared_async():
            if not is_async(function):
                async with self._plain_places:
                    outcome = await self._run(Interruptible(work), thread or self._thread)
                if not inspect.isawaitable(outcome.result):
                    return outcome
            async with self._async_places:
                timed = Timed(_later(work) if is_async(function) else outcome.result)
                began = timed.clock()
                return await within(timed, self._timeout, lambda: timed.clock() - began, self._too_late)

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
            return Outcome(error=(EnvironmentTimeoutError if thread else TimeoutError)(self._too_late()))
        finally:
            future.cancel()

    def _too_late(self) -> str:
        return f"The call gave no result within {self._timeout:g} s."


async def within(
    timed: Timed, timeout: float | None, seconds: Callable[[], float], message: Callable[[], str]
) -> Outcome:
    """Run it on the users' loop. It fails with `message` if the `seconds` that count against it reach `timeout`."""
    future = asyncio.wrap_future(on_users_loop(timed))
    try:
        while not future.done() and (timeout is None or not (timed.is_stuck(timeout) or seconds() >= timeout)):
            await asyncio.wait([future], timeout=timeout and timeout / _LOOKS)
        return future.result() if future.done() else Outcome(error=timeout_error(timed, message()))
    finally:
        future.cancel()


async def _later(work: Callable[[], Awaitable[Any]]) -> Any:
    """Wrong arguments then raise where any other error does."""
    return await work()
