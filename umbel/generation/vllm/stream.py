"""The base class of the vLLM streams, which manages their futures, cancellation, failure and closing."""

import itertools
import operator
import threading
from abc import abstractmethod
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from umbel.generation.engine.rows import Request
from umbel.generation.grammar import Grammar
from umbel.generation.protocol import EngineError, Sampling
from umbel.generation.stream import Result, Stream, drain
from umbel.generation.vllm.common import Outcome, VllmRequest, to_requests
from umbel.types import Completion, Prompt


class VllmStream(Stream):
    """A stream that samples with vLLM. An `EngineError` fails all requests, and any other error fails only its own.

    Args:
        require_room: A function that raises unless vLLM accepts sequences of the given length.
    """

    def __init__(self, sampling: Sampling, require_room: Callable[[int], None]) -> None:
        self._sampling, self._require_room = sampling, require_room
        self._numbers = itertools.count()
        self._futures: dict[int, Result] = {}
        self._grammars: WeakKeyDictionary[Result, Grammar | None] = WeakKeyDictionary()
        self._ended: deque[tuple[Result, Completion | BaseException]] = deque()
        self._failure: BaseException | None = None
        self._step_lock = threading.RLock()
        self._state_lock = threading.RLock()  # held only briefly, so that `submit` never waits for a step
        self.is_closed = False

    def submit(self, request: Request) -> Future[Completion]:
        """Queue a request and return its future without waiting for a step. Cancel the future to abort the request."""
        prompt = Prompt(request.ids, seed=operator.index(request.seed), images=tuple(request.images))
        limit = self._sampling.limit_for(len(prompt.id_array), request.max_tokens)
        self._sampling.check_grammar(request)
        return self.submit_prompt(prompt, replace(self._sampling, max_tokens=limit), request.grammar)

    def submit_prompt(self, prompt: Prompt, sampling: Sampling, grammar: Grammar | None = None) -> Future[Completion]:
        request = replace(*to_requests([prompt], sampling), grammar=grammar.source if grammar else None)
        self._require_room(request.longest)
        with self._state_lock:
            if self.is_closed:
                raise EngineError("This stream has been closed. Open a new one.")
            if self._failure is not None:
                raise self._failure
            self._send(number := next(self._numbers), request)
            future = self._futures[number] = Result(self.step, partial(self._cancel, number))
            self._grammars[future] = grammar
        return future

    def step(self) -> bool:
        try:
            with self._step_lock:
                if self.is_closed:
                    return False
                if self._failure is not None:
                    raise self._failure
                try:
                    return self._advance()
                except BaseException as error:
                    self._failure = error
                    self._end_all(error)
                    raise
        finally:
            self._finish_ended()

    def close(self) -> None:
        self._close(None)

    def __exit__(self, *exception: Any) -> None:
        self._close(exception[1])

    @abstractmethod
    def _send(self, number: int, request: VllmRequest) -> None:
        """Start a request without blocking. Any thread may call this."""

    @abstractmethod
    def _abort(self, number: int) -> None:
        """Abort a request, which may have finished already, without blocking. Any thread may call this."""

    @abstractmethod
    def _advance(self) -> bool:
        """Do one step's work, call `_end` for each finished request, and return whether there was any work."""

    @abstractmethod
    def _clean_up(self, error: BaseException | None) -> None:
        """Stop all remaining work. `error` is the exception that ended the stream or its `with` block, if any."""

    def _end(self, number: int, outcome: Outcome) -> None:
        if isinstance(outcome, EngineError):
            raise outcome
        with self._state_lock:
            if future := self._futures.pop(number, None):
                self._ended.append((future, outcome if isinstance(outcome, Exception) else outcome[0]))

    def _fail(self, error: BaseException) -> None:
        """Fail all requests with an error that was found outside a step."""
        with self._state_lock:
            self._failure = self._failure or error
            self._end_all(self._failure)
        self._finish_ended()

    def _cancel(self, number: int) -> None:
        with self._state_lock:
            if future := self._futures.pop(number, None):
                self._abort(number)
                future.set_running_or_notify_cancel()

    def _end_all(self, error: BaseException) -> None:
        with self._state_lock:
            for number in reversed(self._futures):  # newest first, so that no queued request starts in a freed slot
                self._abort(number)
            self._ended.extend((future, error) for future in self._futures.values())
            self._futures.clear()

    def _close(self, error: BaseException | None) -> None:
        try:
            with self._step_lock:
                if not self.is_closed:
                    self.is_closed = True
                    self._end_all(EngineError("The stream was closed before this request had finished."))
                    self._clean_up(self._failure or error)
        finally:
            self._finish_ended()

    def _finish_ended(self) -> None:
        for future, outcome in drain(self._ended):
            if isinstance(outcome, Completion) and (grammar := self._grammars[future]):
                try:
                    outcome = replace(outcome, allowed=grammar.masks_of(outcome.ids))  # vLLM does not return them.
                except ValueError as error:
                    outcome = error
            future.finish(outcome)
