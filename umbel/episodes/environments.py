"""User environments: inspecting what they offer, and pooling their instances."""

import inspect
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

from umbel.episodes.calls import Caller
from umbel.episodes.threads import OwnThread, TrainersThread
from umbel.episodes.tools import Tool, returns
from umbel.report.text import visible
from umbel.rewards.faults import caused_by, is_printable, message_of
from umbel.utils.calls import Outcome, on_users_loop
from umbel.utils.secrets import remember_attributes

logger = logging.getLogger(__name__)

_SECONDS_TO_CLOSE = 30.0


class RemoteEnvironment(ABC):
    """An environment on a server, which describes its own tools and may serve only a few episodes at once."""

    @abstractmethod
    def tools(self) -> list[Tool]:
        """Return the tools, which are offered instead of the instance's methods."""

    @abstractmethod
    def session(self) -> AbstractAsyncContextManager[None]:
        """Wait for a free session on the server, and hold it for one episode.

        If no session becomes free, `reset` must raise, and not this method. The wait counts toward neither
        `tool_timeout` nor `tool_concurrency`, so it does not block the calls of running episodes.
        """


@dataclass(eq=False)
class Environment:
    """An environment instance, and the thread in which all its synchronous methods run."""

    instance: Any
    thread: OwnThread | TrainersThread

    def session(self) -> AbstractAsyncContextManager[None]:
        return self.instance.session() if isinstance(self.instance, RemoteEnvironment) else nullcontext()

    def close(self) -> Future[Outcome]:
        """Close the instance in its own thread, after any call that the thread is stuck in has returned."""
        future = self.thread.submit(self._close)
        self.thread.stop()
        return future

    def _close(self) -> None:
        try:
            if _can_close(self.instance) and inspect.isawaitable(result := self.instance.close()):
                error = on_users_loop(result).result(_SECONDS_TO_CLOSE).error
                if error is not None:
                    raise error
        except Exception as error:
            logger.warning("%s", visible(f"{type(self.instance).__name__}.close failed with {error!r:.200}"))


class Pool:
    """The instances of one environment factory, which are created on demand and reused.

    The first instance is created immediately, so that its methods can be inspected.

    Args:
        thread: The thread in which all instances run. If it is None, each instance gets its own.

    Attributes:
        name: The name of the environment's class.
        is_plain_text: Whether the environment receives whole replies through `step`, instead of tool calls.
        tools: The tools of the first instance, keyed by method name.
        is_remote: Whether the environment is a `RemoteEnvironment`.
        has_reward: Whether the environment has a `get_reward` method.
    """

    def __init__(self, factory: Callable[[], Any], thread: TrainersThread | None) -> None:
        if not callable(factory):
            raise TypeError(f"`environment_factory` holds {factory!r:.80}. Give the class itself, or a function.")
        self._factory, self._thread = factory, thread
        own = thread or OwnThread()
        future = own.submit(factory)
        if thread:
            thread.run_waiting()
        if (made := future.result()).error is not None:
            own.stop()
            made.error.add_note("`environment_factory` is called without arguments, and must return an environment.")
            if is_printable(made.error):
                raise made.error
            what = f"`environment_factory` raised {type(made.error).__name__}: {message_of(made.error):.2000}"
            raise caused_by(made.error, RuntimeError(visible(what)))
        self._idle = [Environment(first := made.result, own)]
        self._live, self._closing = {id(first)}, list[Future[Outcome]]()
        remember_attributes(first)
        self.name = type(first).__name__
        try:
            self._describe(first)
        except BaseException:
            self.close()
            raise

    def reset_keywords(self, row: Mapping[str, Any], seed: int) -> dict[str, Any]:
        """Return the keyword arguments that `reset` accepts. A Gymnasium-style `reset` gets the row as `options`."""
        named = {"seed": seed, "options": dict(row)}
        takes_all = any(each.kind is each.VAR_KEYWORD for each in self._reset_parameters.values())
        columns = {name: value for name, value in row.items() if takes_all or name in self._reset_parameters}
        return {name: value for name, value in named.items() if name in self._reset_parameters} | columns

    def missing_columns(self, row: Mapping[str, Any]) -> list[str]:
        given = self.reset_keywords(row, 0)
        return [name for name in _required(self._reset_parameters) if name not in given]

    @property
    def takes_seed(self) -> bool:
        return "seed" in self._reset_parameters

    async def take(self, call: Caller) -> Outcome:
        """Take an idle `Environment` or create a new one, and return it as the result of an `Outcome`."""
        if self._idle:
            return Outcome(self._idle.pop())
        thread = self._thread or OwnThread()
        made = await call(self._factory, {}, thread)
        if made.error is not None:
            thread.stop()
            return made
        if id(made.result) in self._live:
            raise ValueError(f"`environment_factory` returned the same {self.name} twice. Create one in each call.")
        self._live.add(id(made.result))
        remember_attributes(made.result)
        return Outcome(Environment(made.result, thread))

    def give_back(self, environment: Environment) -> None:
        self._idle.append(environment)

    def discard(self, environment: Environment) -> None:
        self._live.discard(id(environment.instance))
        closed = environment.close()
        self._closing = [each for each in self._closing if not each.done()]
        if not environment.thread.is_stuck:
            self._closing.append(closed)

    def close(self) -> None:
        while self._idle:
            self.discard(self._idle.pop())
        closing, self._closing = self._closing, []
        if self._thread:
            self._thread.run_waiting()
        if late := wait(closing, _SECONDS_TO_CLOSE).not_done:
            logger.warning("%d environments did not close within %g s.", len(late), _SECONDS_TO_CLOSE)

    def _describe(self, instance: Any) -> None:
        if not callable(getattr(instance, "reset", None)):
            raise ValueError(f"The environment {self.name} has no `reset` method. Add one, which starts an episode.")
        self._reset_parameters = inspect.signature(instance.reset).parameters
        self.has_reward = callable(getattr(instance, "get_reward", None))
        self.is_plain_text = _is_plain_text(instance)
        self.is_remote = isinstance(instance, RemoteEnvironment)
        if self.is_remote:
            self.tools = {tool.name: tool for tool in instance.tools()}
        else:
            methods = {} if self.is_plain_text else _public_methods(instance)
            self.tools = {name: Tool.of(method) for name, method in methods.items()}

    def tools_of(self, environment: Environment) -> list[Tool]:
        if self.is_remote:
            return environment.instance.tools()
        return [replace(tool, function=getattr(environment.instance, name)) for name, tool in self.tools.items()]


def _public_methods(instance: Any) -> dict[str, Callable[..., Any]]:
    """Return the methods that are offered as tools. Properties are never read, since they may raise before `reset`."""
    reserved = {"reset", "get_reward", *(["close"] if _can_close(instance) else [])}
    names = [name for name in dir(instance) if not name.startswith("_") and name not in reserved]
    kinds = {name: inspect.getattr_static(instance, name, None) for name in names}
    callables = (name for name, kind in kinds.items() if callable(kind) or isinstance(kind, classmethod))
    return {name: method for name in callables if inspect.ismethod(method := getattr(instance, name))}


def _is_plain_text(instance: Any) -> bool:
    """Return whether `step` is a Gymnasium-style method.

    A `step` that is annotated to return a string is an ordinary tool. So is one with a tool's docstring, unless it is
    annotated to return a tuple or the instance has an `action_space`.
    """
    if not callable(step := getattr(instance, "step", None)):
        return False
    with suppress(TypeError, ValueError):
        Tool.of(step)
        return returns(step, tuple) or hasattr(instance, "action_space")
    return not returns(step, str)


def _can_close(instance: Any) -> bool:
    """Return whether the instance has a `close` for cleanup. A `close` that needs arguments is a tool."""
    close = getattr(instance, "close", None)
    return callable(close) and not _required(inspect.signature(close).parameters)


def _required(parameters: Mapping[str, inspect.Parameter]) -> list[str]:
    single = (each for each in parameters.values() if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD))
    return [each.name for each in single if each.default is each.empty]
