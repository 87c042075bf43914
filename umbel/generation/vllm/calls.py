"""The requests that are out at one vLLM server, and the watch on its progress."""

import threading
import time
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple, TypeAlias

from umbel.generation.vllm.client import ServerClient
from umbel.generation.vllm.common import Outcome, VllmRequest
from umbel.generation.vllm.line import Line
from umbel.types import Completion

Outcomes: TypeAlias = SimpleQueue[tuple[int, Outcome]]


class _Call(NamedTuple):
    line: Line
    began: float


class Calls:
    """Each open request has a thread, which does not hold up an exit. It may take any time while tokens are made.

    Args:
        complete: Sends a request over a line, and waits for the answer.
        outcomes: Gets each request's number, with its completions or its error.
        most_open: Further requests wait here for their turn.
    """

    def __init__(
        self,
        client: ServerClient,
        complete: Callable[[VllmRequest, Line], list[Completion]],
        outcomes: Outcomes,
        most_open: int,
    ) -> None:
        self._client, self._complete, self._outcomes, self._most_open = client, complete, outcomes, most_open
        self._waiting: dict[int, VllmRequest] = {}
        self._open: dict[int, _Call] = {}
        self._lock = threading.RLock()
        self._closed = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    @property
    def load(self) -> int:
        return len(self._waiting) + len(self._open)

    def send(self, number: int, request: VllmRequest) -> None:
        with self._lock:
            self._waiting[number] = request
            self._open_more()

    def abort(self, number: int) -> None:
        """It will have no outcome, unless it has one already."""
        with self._lock:
            self._waiting.pop(number, None)
            if call := self._open.pop(number, None):
                call.line.cut()
                self._open_more()

    def take_back_waiting(self) -> list[int]:
        """The numbers of those that had not gone out yet. They will have no outcome."""
        with self._lock:
            waiting, self._waiting = self._waiting, {}
        return list(waiting)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            for number in [*self._waiting, *self._open]:
                self.abort(number)

    def _open_more(self) -> None:
        while self._waiting and len(self._open) < self._most_open:
            number, line = next(iter(self._waiting)), Line()
            self._open[number] = _Call(line, time.monotonic())
            threading.Thread(target=self._call, args=(number, self._waiting.pop(number), line), daemon=True).start()

    def _call(self, number: int, request: VllmRequest, line: Line) -> None:
        outcome: Outcome
        try:
            outcome = self._complete(request, line)
        except Exception as error:
            outcome = error
        with self._lock:
            if self._open.pop(number, None):
                self._outcomes.put((number, outcome))
                self._open_more()

    def _watch(self) -> None:
        count, timeout = self._client.tokens_generated(), self._client.timeout
        while not self._closed.wait(timeout):
            due = time.monotonic() - timeout
            before, count = count, self._client.tokens_generated()
            if count is None or count == before:
                with self._lock:
                    for number in [number for number, call in self._open.items() if call.began <= due]:
                        self.abort(number)
                        self._outcomes.put((number, self._client.too_slow("sampling")))
