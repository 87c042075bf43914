"""A pool of worker processes for reward functions and tools, in which a failed call ends only its own worker."""

import functools
import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.util import Finalize
from typing import Any

import cloudpickle
from loky.backend import get_context

from umbel.rewards.faults import EnvironmentCrashError, WorkerError, WorkerTimeoutError, WorkerTraceback, message_of
from umbel.rewards.worker_process import FILE_MODULE_PREFIX, Failure, Request, pickled, supervise
from umbel.utils.calls import Outcome, caught

# These arguments of reward functions are live objects of the trainer, so a worker gets proxies for them.
LIVE_KEYWORDS = ("trainer_state", "log_metric", "log_extra", "environments")

_SECONDS_TO_LOAD = 600.0
_SECONDS_TO_END = 10.0


class Workers:
    """The worker processes of one rank. Each one starts when it is first needed, and runs one call at a time.

    Attributes:
        size: The maximum number of workers.
        functions: The functions that run in the workers, by their `id`.
    """

    def __init__(self, size: int, memory_gb: float | None = None) -> None:
        if not hasattr(os, "fork"):
            raise NotImplementedError("`worker_processes` needs Linux or macOS. Remove it.")
        self.size, self._memory_gb = size, memory_gb
        self.functions: dict[int, Callable[..., Any]] = {}
        self._pickles: dict[int, bytes] = {}
        self._all: list[_Worker] = []
        self._idle: list[_Worker] = []
        self._slots, self._lock, self._closings = threading.Semaphore(size), threading.Lock(), 0

    def __contains__(self, function: object) -> bool:
        return id(function) in self.functions

    def add(self, function: Callable[..., Any], description: str) -> None:
        """Make a function run in the workers unless it opts out, and raise if it cannot be sent to them."""
        if getattr(function, "in_main_process", False):
            return
        try:
            cloudpickle.dumps(function)
        except Exception as error:
            raise TypeError(
                f"{description} cannot be pickled, so it cannot run in `worker_processes`: {message_of(error)}. Create "
                "locks, connections and clients inside the function or in a module that it imports. To keep the "
                "function out of the workers, set `in_main_process = True` on it."
            ) from error
        self.functions[id(function)] = function

    def call(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Any],
        timeout: float | None,
        timeout_message: str,
        remote: tuple[str, ...] = (),
    ) -> Outcome:
        """Call an added function in a worker, from any thread.

        Args:
            timeout: The time limit in seconds. Waiting for a worker and loading the function do not count toward it.
            remote: The names of the arguments that stay in this process.
        """
        closings, key = self._closings, id(function)
        live = {name: value for name, value in arguments.items() if name in remote}
        with self._slots:
            try:
                if (code := self._pickles.get(key)) is None:
                    code = self._pickles[key] = pickled(function, "The function")
                data = pickled({name: arguments[name] for name in arguments if name not in live}, "An argument")
                worker = self._take(closings)
            except EnvironmentCrashError as error:
                return Outcome(error=error)
            try:
                outcome = worker.call(Request(key, code, data, list(live)), live, timeout, timeout_message)
            except BaseException:
                worker.end()
                raise
            with self._lock:
                if closings != self._closings:
                    return Outcome(error=_stopped())
                self._idle.append(worker)
            return outcome

    def close(self) -> None:
        """Kill the workers and the processes that they started. A later call starts a new worker."""
        with self._lock:
            workers, self._all, self._idle, self._pickles = self._all, [], [], {}
            self._closings += 1
        for worker in workers:
            worker.end()

    def _take(self, closings: int) -> "_Worker":
        with self._lock:
            if closings != self._closings:
                raise _stopped()
            while self._idle:
                if (worker := self._idle.pop()).is_alive:
                    return worker
                worker.end()
                self._all.remove(worker)
            try:
                self._all.append(worker := _Worker(self._memory_gb))
            except OSError as error:
                raise EnvironmentCrashError(f"A worker process could not be started: {error}") from error
            return worker


class _Worker:
    """The main process's handle on one worker and its supervisor."""

    def __init__(self, memory_gb: float | None) -> None:
        (self._calls, calls), (self._control, control) = Pipe(), Pipe()
        modules = sys.modules.copy().items()
        files = {name: module.__file__ for name, module in modules if name.startswith(FILE_MODULE_PREFIX)}
        # loky starts a fresh interpreter and, unlike `multiprocessing`, does not run the training script again in it.
        process = get_context("loky").Process(target=supervise, args=(calls, control, memory_gb, files))
        with calls, control:
            process.start()
        self._loaded: set[int] = set()
        # This also runs if the handle is garbage collected, and at exit before `multiprocessing` joins its children.
        self.end = Finalize(self, _end, (process, self._control), exitpriority=0)

    @property
    def is_alive(self) -> bool:
        return self.end.still_active() and not self._control.poll()

    def call(self, request: Request, live: Mapping[str, Any], timeout: float | None, timeout_message: str) -> Outcome:
        has_started = False
        deadline: float | None = time.monotonic() + _SECONDS_TO_LOAD
        try:
            self._calls.send(request._replace(function=None) if request.key in self._loaded else request)
            while self._has_message_by(deadline):
                kind, value = self._calls.recv()
                if kind == "started":
                    has_started, deadline = True, timeout and time.monotonic() + timeout
                    self._loaded.add(request.key)
                elif kind == "ask":
                    self._calls.send_bytes(_answer(live, value))
                elif kind == "result":
                    return caught(functools.partial(pickle.loads, value))
                elif has_started:
                    return Outcome(error=_rebuilt(value))
                else:
                    error = _not_loaded(f"raised {value.name}: {value.message}")
                    error.__cause__ = WorkerTraceback(value.traceback, True)
                    return Outcome(error=error)
            self.end()
            late = f"took more than {_SECONDS_TO_LOAD:g} s"
            return Outcome(error=WorkerTimeoutError(timeout_message) if has_started else _not_loaded(late))
        except (EOFError, OSError):
            reason = "ended unexpectedly"
            with suppress(EOFError, OSError):
                reason = self._control.recv() if self._control.poll(_SECONDS_TO_END) else reason
            self.end()
            return Outcome(error=WorkerError(f"The worker process {reason}.") if has_started else _not_loaded(reason))

    def _has_message_by(self, deadline: float | None) -> bool:
        if deadline is None:
            return True
        while (seconds := deadline - time.monotonic()) > 0:
            if self._calls.poll(min(seconds, _SECONDS_TO_LOAD)):  # `poll` overflows on a very long wait.
                return True
        return False


def _end(process: Any, control: Any) -> None:
    with suppress(OSError):
        control.send(None)
    process.join(_SECONDS_TO_END)


def _answer(live: Mapping[str, Any], question: bytes) -> bytes:
    """Call a live argument or read its attribute for a worker, and return the pickled result and error."""
    try:
        name, attribute, args, kwargs = pickle.loads(question)
        result = live[name](*args, **kwargs) if attribute is None else getattr(live[name], attribute)
        return pickled((result, None), f"A value from `{name}`")
    except Exception as error:
        return bytes(cloudpickle.dumps((None, error)))


def _rebuilt(failure: Failure) -> BaseException:
    """Return a worker's exception. One that does not survive pickling is replaced by one with its name and message."""
    error = caught(functools.partial(pickle.loads, failure.pickled)).result
    if not isinstance(error, BaseException) or message_of(error) != failure.message:
        error = _error_type(failure.name)(failure.message)
    error.__cause__ = WorkerTraceback(failure.traceback, failure.is_infrastructure)
    return error


@functools.cache
def _error_type(name: str) -> type[Exception]:
    return type(name, (Exception,), {})


def _not_loaded(reason: str) -> EnvironmentCrashError:
    return EnvironmentCrashError(f"While loading the function and its arguments, the worker process {reason}.")


def _stopped() -> EnvironmentCrashError:
    return EnvironmentCrashError("The worker processes were shut down during the call.")
