"""A stream for vLLM servers. Each request is sent when it is submitted, and a step only collects the responses."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from multiprocessing.pool import ThreadPool
from queue import Empty, SimpleQueue

from umbel.generation.protocol import EngineError, Sampling
from umbel.generation.vllm.common import Outcome, VllmRequest
from umbel.generation.vllm.resumable import ResumableRequest
from umbel.generation.vllm.routing import Router
from umbel.generation.vllm.server import VllmServer
from umbel.generation.vllm.stream import VllmStream
from umbel.types import Completion
from umbel.utils.distributed import Ranks

_STEP_SECONDS = 0.02
_ANSWER_SECONDS = 0.2  # how long to wait for responses after an abort, before aborting again


class ServerStream(VllmStream):
    """A stream whose requests run on vLLM servers.

    It raises if a server's weights change unexpectedly. Once `resume` has been called, that is checked whenever the
    server responds. Otherwise it is checked when the stream closes.

    Args:
        max_open: The maximum number of open requests over all servers. Further requests wait in a queue.
    """

    is_remote = True

    def __init__(
        self,
        servers: Sequence[VllmServer],
        sampling: Sampling,
        require_room: Callable[[int], None],
        ranks: Ranks,
        max_open: int,
    ) -> None:
        super().__init__(sampling, require_room)
        self._servers, self._ranks = servers, ranks
        self._paused = threading.Event()
        self._version: int | None = None
        self._outcomes: SimpleQueue[tuple[int, Outcome]] = SimpleQueue()
        self._arrived: deque[tuple[int, Outcome]] = deque()
        self._semaphores = [asyncio.Semaphore(max(max_open // len(servers), 1)) for _ in servers]
        self._unanswered: list[dict[int, Future[list[Completion]]]] = [{} for _ in servers]
        self._router = Router(first=ranks.rank)  # so that ranks with one prompt each use different servers
        self._requests: dict[int, ResumableRequest] = {}  # oldest first
        self._sent: dict[int, int] = {}  # the server of each request that is not held back by a pause

    @property
    def is_running(self) -> bool:
        """Whether the stream has been resumed, and has not been paused or closed since."""
        return self._version is not None and not self._paused.is_set() and not self.is_closed

    def step(self) -> bool:
        with suppress(Empty):  # wait outside the lock, or a thread that steps constantly would starve the others
            self._arrived.append(self._outcomes.get(timeout=_STEP_SECONDS if self._futures else 0))
            while True:
                self._arrived.append(self._outcomes.get_nowait())
        return super().step()

    def pause(self) -> None:
        began = time.monotonic()
        try:
            # All ranks stop sending before any server is interrupted. A request in transit misses the abort, so the
            # abort is repeated until every request has come back.
            busy = self._ranks.gather(self._hold_back)
            while busy:
                self._ranks.run(partial(self._interrupt, set(busy), began))
                busy = self._ranks.gather(partial(self._collect, _ANSWER_SECONDS))
        except Exception as error:
            self._fail(EngineError(str(error)))
            raise
        with self._state_lock:
            self._router.forget()  # the weight sync will clear the servers' prefix caches

    def resume(self, version: int) -> None:
        with self._state_lock:
            self._version = version
            self._paused.clear()
            for number in [number for number in self._requests if number not in self._sent]:
                self._dispatch(number)

    def _hold_back(self) -> list[int]:
        with self._state_lock:
            self._paused.set()
        return self._collect(0)

    def _interrupt(self, servers: set[int], began: float) -> None:
        if self._ranks.is_main:
            with ThreadPool(len(servers)) as pool:
                pool.map(lambda server: self._servers[server].interrupt(began), servers)

    def _collect(self, seconds: float) -> list[int]:
        """Collect responses for up to `seconds`, and return the servers that still owe this rank a response."""
        deadline = time.monotonic() + seconds
        with suppress(EngineError):
            while self._sent and time.monotonic() < deadline:
                self.step()
        with self._state_lock:
            if self._failure is not None:  # raise a new error, because a collective propagates each error only once
                raise EngineError(str(self._failure)) from self._failure
            return list(set(self._sent.values()))

    def _send(self, number: int, request: VllmRequest) -> None:
        self._requests[number] = ResumableRequest(request)
        if not self._paused.is_set():
            self._dispatch(number)

    def _dispatch(self, number: int) -> None:
        resumable, loads = self._requests[number], list(map(len, self._unanswered))
        # Route by the original prompt, so that a group that continues after a pause still shares its cached prefix.
        server = self._sent[number] = self._router.choose(resumable.request.ids, resumable.request.images, loads)
        future = self._servers[server].submit(resumable.rest(), self._semaphores[server], self._paused.is_set)
        self._unanswered[server][number] = future
        future.add_done_callback(partial(self._on_answer, server, number))

    def _on_answer(self, server: int, number: int, future: Future[list[Completion]]) -> None:
        del self._unanswered[server][number]
        if not future.cancelled():
            self._outcomes.put((number, future.exception() or future.result()))  # type: ignore[arg-type]

    def _abort(self, number: int) -> None:
        self._requests.pop(number, None)
        if (server := self._sent.pop(number, None)) is not None and (future := self._unanswered[server].get(number)):
            future.cancel()

    def _advance(self) -> bool:
        if not self._futures:
            return False
        arrived = [self._arrived.popleft() for _ in range(len(self._arrived))]
        if self._version is not None:  # these completions are trained on long before the stream closes
            answered = {self._sent.get(number) for number, outcome in arrived if not isinstance(outcome, Exception)}
            for index, server in enumerate(self._servers):
                if index in answered:
                    server.require_same_weights()
        for number, outcome in arrived:
            self._receive(number, outcome)
        return True

    def _clean_up(self, error: BaseException | None) -> None:
        if error is None and self._version is None:
            for server in self._servers:
                server.require_same_weights()

    def _receive(self, number: int, outcome: Outcome) -> None:
        with self._state_lock:
            if (server := self._sent.pop(number, None)) is None:  # it was cancelled
                return
            if not isinstance(outcome, Exception):
                resumable = self._requests[number]
                if (whole := resumable.extend(outcome[0], self._version)) is None:
                    return
                self._router.remember(resumable.request.ids + whole.ids, resumable.request.images, server)
                outcome = [whole]
            del self._requests[number]
            self._end(number, outcome)
