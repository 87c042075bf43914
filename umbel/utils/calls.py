"""Running user code so that it can fail, hang or exit without bringing down the trainer."""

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

SECONDS_TO_UNWIND = 0.5  # the time that an interrupted call gets to run its `finally` blocks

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
    except BaseException as error:  # user code may call `sys.exit`
        return Outcome(error=error)


class _Interrupted(BaseException):
    """The exception raised inside a call that has timed out. `except Exception` does not catch it."""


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
    """Run a sync function in a new thread, which can be abandoned if the function hangs."""
    future: Future[Outcome] = Future()
    future.set_running_or_notify_cancel()
    start_thread(lambda: future.set_result(caught(work)), "umbel-call")
    return future


def on_users_loop(result: Awaitable[Any]) -> Future[Outcome]:
    """Await `result` on the one event loop of all rewards, tools and harnesses, which lets them share clients."""

    async def awaited() -> Outcome:
        try:
            return Outcome(await result)
        except BaseException as error:
            return Outcome(error=error)

    return asyncio.run_coroutine_threadsafe(awaited(), lasting_loop("users"))


def lasting_loop(name: str) -> asyncio.AbstractEventLoop:
    """Return the persistent event loop with this name, starting it on first use.

    The loop persists because async clients bind to one loop. It has its own thread because a notebook's main thread
    already runs a loop.
    """
    with _lock:
        if (key := (os.getpid(), name)) not in _loops:
            _loops[key] = loop = asyncio.new_event_loop()
            loop.set_default_executor(ThreadPoolExecutor(initializer=_device_setter()))  # for `asyncio.to_thread`

            def run() -> None:
                while True:
                    with suppress(SystemExit, KeyboardInterrupt):  # a task propagates these to the loop too
                        loop.run_forever()

            start_thread(run, f"umbel-{name}")
        return _loops[key]


def abandon_loop(loop: asyncio.AbstractEventLoop) -> None:
    """Discard a loop that a coroutine has blocked, so that later coroutines get a new one."""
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
    """Return a function that selects the calling thread's device. New threads start on device 0 on every rank."""
    has_accelerator = torch.accelerator.current_accelerator(check_available=True) is not None
    device = torch.accelerator.current_device_index() if has_accelerator else 0
    return lambda: torch.accelerator.set_device_index(device) if device else None
