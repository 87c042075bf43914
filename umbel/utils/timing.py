"""Timing user coroutines on their shared event loop, so that one that blocks does not use up the others' timeouts."""

import logging
import time
from collections.abc import Awaitable, Generator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from umbel.utils.calls import abandon_loop, lasting_loop

logger = logging.getLogger(__name__)

_SECONDS_TO_WARN = 1.0


@dataclass
class _Blocking:
    """The total time for which coroutines have held a loop without yielding, and when the current one started."""

    seconds: float = 0.0
    since: float | None = None
    holder: int = 0
    has_warned: bool = False


_blocking: WeakKeyDictionary[Any, _Blocking] = WeakKeyDictionary()


class Timed:
    """An awaitable that wraps `work` and measures its time. Await it on the shared loop instead of `work`."""

    def __init__(self, work: Awaitable[Any]) -> None:
        self._work, self._loop, self._own_seconds = work, lasting_loop("users"), 0.0
        self._blocking = _blocking.setdefault(self._loop, _Blocking())

    def clock(self) -> float:
        """Return a time in seconds that does not advance while another coroutine holds the loop."""
        return (self._blocking.since or time.monotonic()) - self._blocking.seconds + self._own_seconds

    def is_stuck(self, timeout: float) -> bool:
        """Return whether a coroutine has held the loop for `timeout` seconds.

        Such a coroutine cannot be canceled, so later calls get a new loop.
        """
        if is_stuck := (since := self._blocking.since) is not None and time.monotonic() - since >= timeout:
            abandon_loop(self._loop)
        return is_stuck

    @property
    def is_held_up(self) -> bool:
        """Whether another coroutine is holding the loop."""
        return self._blocking.since is not None and self._blocking.holder != id(self)

    def __await__(self) -> Generator[Any, Any, Any]:
        steps, sent, error = self._work.__await__(), None, None
        while True:
            self._blocking.holder = id(self)
            self._blocking.since = began = time.monotonic()
            try:
                waited_for = steps.send(sent) if error is None else steps.throw(error)
            except StopIteration as end:
                return end.value
            finally:
                self._count(time.monotonic() - began)
            try:
                sent, error = (yield waited_for), None
            except BaseException as thrown:
                error = thrown

    def _count(self, seconds: float) -> None:
        blocking = self._blocking
        blocking.since, blocking.seconds = None, blocking.seconds + seconds
        self._own_seconds += seconds
        if seconds > _SECONDS_TO_WARN and not blocking.has_warned:
            blocking.has_warned = True
            logger.warning("An async function blocked the event loop for %.1f s. Make it a plain `def`.", seconds)
