"""Streams, which take generation requests at any time, each with its own token limit."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self, TypeVar

from umbel.generation.engine.rows import Request
from umbel.types import Completion

T = TypeVar("T")


class Stream(ABC):
    """A queue of generation requests, to which any thread may submit.

    It advances while a thread waits for a result or calls `step`.

    Attributes:
        patience: How many seconds to wait for more requests before the next `step`, so that they can be batched.
        is_remote: Whether other processes do the work. If so, one other thread may call `step` while the model trains.
    """

    patience = 0.0
    is_remote = False

    @abstractmethod
    def submit(self, request: Request) -> Future[Completion]:
        """Add a request and return its future, without waiting for a step."""

    @abstractmethod
    def step(self) -> bool:
        """Do some of the work, and complete the futures of finished requests. Return False if there was no work."""

    @abstractmethod
    def close(self) -> None:
        """Close the stream. Unfinished requests fail."""

    def pause(self) -> None:
        """Stop sampling until `resume` and drop the KV cache, so that the weights can change.

        Every rank calls this together. Requests may still be submitted, and unfinished requests keep their tokens.
        """
        raise NotImplementedError(f"{type(self).__name__} cannot stay open while the weights change.")

    def resume(self, version: int) -> None:
        """Continue sampling, and record `version` in `Completion.versions` for each new token."""
        raise NotImplementedError(f"{type(self).__name__} cannot stay open while the weights change.")

    def abandon(self) -> None:
        """Close the stream as after an error, without running checks or waiting for other ranks."""
        self.__exit__(RuntimeError, RuntimeError("The stream was abandoned."), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self.close()


class Result(Future[Completion]):
    """The future of a request. Waiting for it advances its stream."""

    def __init__(self, step: Callable[[], bool], on_cancel: Callable[[], object] = lambda: None) -> None:
        super().__init__()
        self._step, self._on_cancel = step, on_cancel

    def cancel(self) -> bool:
        if is_cancelled := super().cancel():
            self._on_cancel()
        return is_cancelled

    def result(self, timeout: float | None = None) -> Completion:
        return super().result(self._drive(timeout))

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self._drive(timeout))

    def finish(self, outcome: Completion | BaseException) -> None:
        if not self.set_running_or_notify_cancel():
            return
        if isinstance(outcome, BaseException):
            self.set_exception(outcome)
        else:
            self.set_result(outcome)

    def _drive(self, timeout: float | None) -> float | None:
        """Step the stream until this future is done or `timeout` has passed, and return the time that is left."""
        deadline = None if timeout is None else time.monotonic() + timeout
        with suppress(Exception):  # A stream passes its error to every unfinished request.
            while not self.done() and (deadline is None or time.monotonic() < deadline) and self._step():
                pass
        return None if deadline is None else max(deadline - time.monotonic(), 0)


def drain(ended: deque[T]) -> Iterator[T]:
    """Pop and yield the items one at a time.

    Call this without holding a lock, because a future's callback may wait for another future or step the stream.
    """
    while True:
        try:
            first = ended.popleft()
        except IndexError:  # Another thread may take the last item after any test for emptiness.
            return
        yield first


class WithoutLogprobs(Stream):
    """A wrapper that removes the log-probabilities from another stream's completions."""

    def __init__(self, inner: Stream) -> None:
        self._inner, self.patience = inner, inner.patience

    def submit(self, request: Request) -> Future[Completion]:
        inner = self._inner.submit(request)
        outer = Result(self.step, inner.cancel)

        def pass_on(done: Future[Completion]) -> None:
            if not done.cancelled():
                outer.finish(done.exception() or replace(done.result(), logprobs=None))

        inner.add_done_callback(pass_on)
        return outer

    def step(self) -> bool:
        has_work = self._inner.step()
        self.patience = self._inner.patience
        return has_work

    def close(self) -> None:
        self._inner.close()

    def __exit__(self, *exception: Any) -> None:
        self._inner.__exit__(*exception)
