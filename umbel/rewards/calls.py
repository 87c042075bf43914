"""One call of a reward function, plain or async: its time limit and its retries."""

import asyncio
import functools
import inspect
import os
import threading
import time
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

RewardFunction: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class CallPolicy:
    """The config's options that begin with `reward_` describe these."""

    timeout: float | None = None
    retries: int = 0
    retry_delay: float = 1.0
    batch_size: int | None = None
    concurrency: int | None = None
    skips_failures: bool = False


class Outcome(NamedTuple):
    result: Any = None
    error: BaseException | None = None
    retries: int = 0


def is_async(function: RewardFunction) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def call(function: RewardFunction, make_keywords: Callable[[], Mapping[str, Any]], policy: CallPolicy) -> Outcome:
    """Each try gets keywords of its own."""
    for retries in range(policy.retries + 1):
        time.sleep(policy.retry_delay * 2 ** (retries - 1) if retries else 0)
        outcome = _try(functools.partial(function, **make_keywords()), policy.timeout)
        if outcome.error is None:
            break
    return outcome._replace(retries=retries)


def _try(work: Callable[[], Any], timeout: float | None) -> Outcome:
    outcome = _caught(work) if timeout is None else _within(_in_a_thread(work), timeout)
    if inspect.isawaitable(outcome.result):
        return _within(asyncio.run_coroutine_threadsafe(_awaited(outcome.result), _event_loop(os.getpid())), timeout)
    return outcome


def _caught(work: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(work())
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # code that a reward runs may call `sys.exit`
        return Outcome(error=error)


async def _awaited(result: Awaitable[Any]) -> Outcome:
    try:
        return Outcome(await result)
    except BaseException as error:
        return Outcome(error=error)


def _in_a_thread(work: Callable[[], Any]) -> Future[Outcome]:
    """A plain function cannot be stopped, so it runs where it can be left behind."""
    future: Future[Outcome] = Future()
    future.set_running_or_notify_cancel()
    threading.Thread(target=lambda: future.set_result(_caught(work)), name="umbel-reward", daemon=True).start()
    return future


def _within(future: Future[Outcome], timeout: float | None) -> Outcome:
    if wait([future], timeout).done:
        return future.result()
    future.cancel()
    return Outcome(error=TimeoutError(f"It gave no result within `reward_timeout` = {timeout:g} s."))


@functools.cache
def _event_loop(_process: int) -> asyncio.AbstractEventLoop:
    """One lasting loop in its own thread: async clients bind to a loop, and a notebook's thread already runs one."""
    loop = asyncio.new_event_loop()

    def run() -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # a task passes these to the loop, as well as to its caller
                loop.run_forever()

    threading.Thread(target=run, name="umbel-rewards", daemon=True).start()
    return loop
