"""Running users' code where it can fail, hang or exit without taking the trainer with it."""

import asyncio
import ctypes
import inspect
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.pool import ThreadPool
from typing import Any, NamedTuple

import torch

SECONDS_TO_UNWIND = 0.5  # for an interrupted call to run its `finally` blocks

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


class _Interrupted(BaseException):
    """Raised in a call that has passed its time limit. `except Exception` does not catch it."""


class Interruptible:
    """A call that another thread can interrupt, in the way that Ctrl-C interrupts the main thread.

    An endless loop would otherwise slow down every later call, and never undo what it changed, such as `sys.stdout`.
    """

    def __init__(self, work: Callable[[], Any]) -> None:
        self._work, self._lock = work, threading.Lock()
        self._thread: int | None = None

    def __call__(self) -> Any:
        try:
            self._thread = threading.get_ident()
            return self._work()
        finally:
            with self._lock:
                self._thread = None

    def interrupt(self) -> None:
        """Raise an exception in the call. A call that is blocked outside Python gets it only when it returns."""
        with self._lock:
            if self._thread is not None:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._thread), ctypes.py_object(_Interrupted))


def in_a_thread(work: Callable[[], Any]) -> Future[Outcome]:
    """Run a plain function in a new thread, which can be left behind if the function hangs."""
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
            loop.set_default_executor(ThreadPoolExecutor(initializer=_device_setter()))  # for `asyncio.to_thread`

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
    """Start a daemon thread on the calling thread's device."""
    set_device = _device_setter()

    def run() -> None:
        set_device()
        work()

    threading.Thread(target=run, name=name, daemon=True).start()


def thread_pool(size: int) -> ThreadPool:
    """Return a pool of threads on the calling thread's device."""
    return ThreadPool(size, _device_setter())


def _device_setter() -> Callable[[], None]:
    """The current device belongs to a thread, and a new thread starts on device 0 whatever its rank."""
    has_accelerator = torch.accelerator.current_accelerator(check_available=True) is not None
    device = torch.accelerator.current_device_index() if has_accelerator else 0
    return lambda: torch.accelerator.set_device_index(device) if device else None
