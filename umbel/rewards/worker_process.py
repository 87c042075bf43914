"""The code that runs inside a worker process, and in the supervisor process that ends it.

The supervisor is a fresh interpreter without threads, which forks the worker. It runs no user code, so it can act
whatever the worker does. Neither process imports torch unless the user's code does.
"""

import asyncio
import ctypes
import importlib.util
import inspect
import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import cloudpickle
import psutil

from umbel.rewards.faults import EnvironmentCrashError, is_infrastructure, message_of

FILE_MODULE_PREFIX = "umbel_user_"  # This starts the name of a module that was loaded from a `file.py:name` reference.

_POLL_SECONDS = 0.02
_POLLS_PER_SCAN = 25  # Finding a worker's children reads the whole process table, so it is done less often.
_PR_SET_CHILD_SUBREAPER = 36


class Request(NamedTuple):
    """One call of a function.

    Attributes:
        key: The number under which the worker keeps the function.
        function: The pickled function, or None if the worker already has it.
        arguments: The pickled keyword arguments.
        remote: The names of further keyword arguments, whose values stay in the main process.
    """

    key: int
    function: bytes | None
    arguments: bytes
    remote: list[str]


class Failure(NamedTuple):
    """A worker's exception. Pickling drops its causes and traceback, so the worker decides whose fault it is."""

    pickled: bytes
    name: str
    message: str
    traceback: str
    is_infrastructure: bool

    @classmethod
    def of(cls, error: BaseException) -> "Failure":
        pickled = b""
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
        text = "".join(traceback.format_exception(error))
        return cls(pickled, type(error).__name__, message_of(error), text, is_infrastructure(error))


def supervise(calls: Connection, control: Connection, memory_gb: float | None, files: Mapping[str, str]) -> None:
    """Run a worker until it exits, exceeds `memory_gb` or is no longer needed, and then kill all that it started.

    Args:
        calls: The connection on which the worker receives its requests.
        control: Any message on this connection ends the worker. The reason why the worker ended is sent back on it.
        files: The paths of the modules that cannot be imported by name.
    """
    # After Ctrl-C or a scheduler's SIGTERM, the trainer finishes its step, and it needs the workers for that.
    os.setsid()
    signal.signal(signal.SIGTERM, lambda *_: None)
    if sys.platform == "linux":  # Orphans then become children of this process, even if they left the worker's session.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    os.set_inheritable(calls.fileno(), False)
    if not (worker := os.fork()):
        try:
            control.close()
            _serve(calls, files)
        finally:
            os._exit(1)
    calls.close()
    try:
        with suppress(OSError):
            control.send(_watch(worker, control, memory_gb))
    finally:
        with suppress(OSError):
            os.killpg(worker, signal.SIGKILL)
        while children := psutil.Process().children(recursive=True):
            for child in children:
                with suppress(psutil.Error):
                    child.kill()
            psutil.wait_procs(children, _POLL_SECONDS)


def _watch(worker: int, control: Connection, memory_gb: float | None) -> str:
    """Wait until the worker must end, and return the reason."""
    trainer, polls = multiprocessing.parent_process(), itertools.count()
    while not control.poll(_POLL_SECONDS) and trainer and os.getppid() == trainer.pid:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == worker:
                code = os.waitstatus_to_exitcode(ended[1])
                return f"exited with status {code}" if code >= 0 else f"was ended by signal {-code}"
        if memory_gb is not None:
            if next(polls) % _POLLS_PER_SCAN == 0:
                processes = psutil.Process().children(recursive=True)
            if sum(map(_resident_bytes, processes)) > memory_gb * 2**30:
                return f"used more memory than `worker_memory_gb` = {memory_gb:g}"
    return "was stopped"


def _resident_bytes(process: psutil.Process) -> int:
    try:
        return int(process.memory_info().rss)
    except psutil.Error:
        return 0


def _serve(calls: Connection, files: Mapping[str, str]) -> NoReturn:
    os.setsid()
    # Processes that the user's code starts must behave as they would if the trainer's process had started them.
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    multiprocessing.set_start_method(None, force=True)
    sys.meta_path.append(_FileFinder(files))
    pid = os.getpid()
    functions: dict[int, Callable[..., Any]] = {}
    lock, runner = threading.Lock(), asyncio.Runner()  # The event loop persists, because async clients bind to one.

    def ask(*question: Any) -> Any:
        with lock:
            calls.send(("ask", cloudpickle.dumps(question)))
            result, error = pickle.loads(calls.recv_bytes())
        if error is not None:
            raise error
        return result

    while True:
        request: Request = calls.recv()
        try:
            if request.function is not None:
                functions[request.key] = pickle.loads(request.function)
            arguments = pickle.loads(request.arguments) | {name: _Remote(name, ask) for name in request.remote}
            calls.send(("started", None))
            if inspect.isawaitable(result := functions[request.key](**arguments)):
                result = runner.get_loop().run_until_complete(result)
            reply: tuple[str, Any] = ("result", pickled(result, "The function's result"))
        except BaseException as error:  # user code may call `sys.exit`
            reply = ("error", Failure.of(error))
        for stream in (sys.stdout, sys.stderr):  # A worker ends by being killed, which would lose buffered output.
            with suppress(Exception):
                stream.flush()
        if os.getpid() != pid:  # The function forked. A second reply would be taken for the next call's.
            os._exit(0)
        with lock:
            calls.send(reply)


def pickled(value: Any, what: str) -> bytes:
    """Pickle a value that passes between a worker and the main process. A failure is not the policy's fault."""
    try:
        return bytes(cloudpickle.dumps(value))
    except Exception as error:
        raise EnvironmentCrashError(
            f"{what} cannot be pickled, which `worker_processes` requires: {message_of(error)}. Use plain data, or set "
            "`in_main_process = True` on the function."
        ) from error


class _Remote:
    """A proxy for an argument that stays in the main process, where its calls and attribute lookups are carried out."""

    def __init__(self, name: str, ask: Callable[..., Any]) -> None:
        self._name, self._ask = name, ask

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._ask(self._name, None, args, kwargs)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):
            raise AttributeError(attribute)
        return self._ask(self._name, attribute, (), {})

    def __getitem__(self, _: Any = None) -> NoReturn:
        raise EnvironmentCrashError(
            f"`{self._name}` cannot be read in a worker process. Set `in_main_process = True` on the function."
        )

    __iter__ = __len__ = __getitem__

    def __bool__(self) -> bool:
        return True


@dataclass
class _FileFinder:
    """An import hook for the modules that the main process loaded from a path."""

    files: Mapping[str, str]

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self.files[name]) if name in self.files else None
