"""Running users' code where it can fail, hang or exit without taking the trainer with it."""

import asyncio
import inspect
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple

import torch

_loops: dict[tuple[int, str], asyncio.AbstractEventLoop] = {}
_lock = threading.Lock()


class Outcome(NamedTuple):
    result: Any = None
    error: BaseException | None = None
    retries: int = 0


def is_async(function: Callable[..., Any]) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def caught(work: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(work())
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # such code may call `sys.exit`
        return Outcome(error=error)


def in_a_thread(work: Callable[[], Any]) -> Future[Outcome]:
    """A plain function cannot be stopped, so it runs where it can be left behind."""
    future: Future[Outcome] = Future()
    future.set_running_or_notify_cancel()
    start_thread(lambda: future.set_result(caught(work)), "umbel-call")
    return future


def on_users_loop(result: Awaitable[Any]) -> Future[Outcome]:
    """Rewards, tools and harnesses share one loop, so that they can share an async client."""

    async def awaited() -> Outcome:
        try:
            return Outcome(await result)
        except BaseException as error:
            return Outcome(error=error)

    return asyncio.run_coroutine_threadsafe(awaited(), lasting_loop("users"))


def lasting_loop(name: str) -> asyncio.AbstractEventLoop:
    """In a thread of its own: async clients bind to a loop, and a notebook's thread already runs one."""
    with _lock:
        if (key := (os.getpid(), name)) not in _loops:
            _loops[key] = loop = asyncio.new_event_loop()

            def run() -> None:
                while True:
                    with suppress(SystemExit, KeyboardInterrupt):  # a task passes these to the loop too
                        loop.run_forever()

            start_thread(run, f"umbel-{name}")
        return _loops[key]


def abandon_loop(loop: asyncio.AbstractEventLoop) -> None:
    """A coroutine has blocked it, so later ones get another."""
    with _lock:
        for key in [key for key, each in _loops.items() if each is loop]:
            del _loops[key]


def start_thread(work: Callable[[], Any], name: str) -> None:
    """It gets this thread's accelerator, or every rank's would use the first."""
    has_accelerator = torch.accelerator.current_accelerator(check_available=True) is not None
    device = torch.accelerator.current_device_index() if has_accelerator else 0

    def run() -> None:
        if device:
            torch.accelerator.set_device_index(device)
        work()

    threading.Thread(target=run, name=name, daemon=True).start()
