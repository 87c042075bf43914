"""A stream on vLLM servers. Each request goes out as it comes, and a step only collects the answers."""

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
from umbel.generation.vllm.draft import Draft
from umbel.generation.vllm.routing import Router
from umbel.generation.vllm.server import VllmServer
from umbel.generation.vllm.stream import VllmStream
from umbel.types import Completion
from umbel.utils.distributed import Ranks

_STEP_SECONDS = 0.02
_ANSWER_SECONDS = 0.2  # after an interruption, until a request without an answer is taken to have missed it


class ServerStream(VllmStream):
    """It raises if a server changes its weights unasked: at the close, or after a `resume` with that server's answer.

    Args:
        most_open: Requests at all servers together. Further ones wait for their turn.
    """

    is_remote = True

    def __init__(
        self,
        servers: Sequence[VllmServer],
        sampling: Sampling,
        require_room: Callable[[int], None],
        ranks: Ranks,
        most_open: int,
    ) -> None:
        super().__init__(sampling, require_room)
        self._servers, self._ranks = servers, ranks
        self._paused = threading.Event()
        self._version: int | None = None
        self._outcomes: SimpleQueue[tuple[int, Outcome]] = SimpleQueue()
        self._arrived: deque[tuple[int, Outcome]] = deque()
        self._semaphores = [asyncio.Semaphore(max(most_open // len(servers), 1)) for _ in servers]
        self._unanswered: list[dict[int, Future[list[Completion]]]] = [{} for _ in servers]
        self._router = Router(first=ranks.rank)  # or ranks with one prompt each would all use one server
        self._drafts: dict[int, Draft] = {}  # oldest first
        self._sent: dict[int, int] = {}  # the server of each draft that is not held back

    @property
    def is_running(self) -> bool:
        """Whether it is between a `resume` and the next `pause` or the close."""
        return self._version is not None and not self._paused.is_set() and not self.is_closed

    def step(self) -> bool:
        with suppress(Empty):  # outside the lock, or a thread that steps without a break would shut all others out
            self._arrived.append(self._outcomes.get(timeout=_STEP_SECONDS if self._futures else 0))
            while True:
                self._arrived.append(self._outcomes.get_nowait())
        return super().step()

    def pause(self) -> None:
        began = time.monotonic()
        try:
            # No server is interrupted until all ranks hold back. A request in transit misses that, and needs a repeat.
            busy = self._ranks.gather(self._hold_back)
            while busy:
                self._ranks.run(partial(self._interrupt, set(busy), began))
                busy = self._ranks.gather(partial(self._collect, _ANSWER_SECONDS))
        except Exception as error:
            self._fail(EngineError(str(error)))
            raise
        with self._listing:
            self._router.forget()  # as the servers' caches will

    def resume(self, version: int) -> None:
        with self._listing:
            self._version = version
            self._paused.clear()
            for number in [number for number in self._drafts if number not in self._sent]:
                self._dispatch(number)

    def _hold_back(self) -> list[int]:
        with self._listing:
            self._paused.set()
        return self._collect(0)

    def _interrupt(self, servers: set[int], began: float) -> None:
        if self._ranks.is_main:
            with ThreadPool(len(servers)) as pool:
                pool.map(lambda server: self._servers[server].interrupt(began), servers)

    def _collect(self, seconds: float) -> list[int]:
        """Returns the servers that still owe this rank an answer."""
        deadline = time.monotonic() + seconds
        with suppress(EngineError):
            while self._sent and time.monotonic() < deadline:
                self.step()
        with self._listing:
            if self._failure is not None:  # raised anew, since a collective passes each error on only once
                raise EngineError(str(self._failure)) from self._failure
            return list(set(self._sent.values()))

    def _send(self, number: int, request: VllmRequest) -> None:
        self._drafts[number] = Draft(request)
        if not self._paused.is_set():
            self._dispatch(number)

    def _dispatch(self, number: int) -> None:
        draft, loads = self._drafts[number], list(map(len, self._unanswered))
        # By the prompt alone, so that a group that goes on after a pause still shares it.
        server = self._sent[number] = self._router.choose(draft.request.ids, draft.request.images, loads)
        future = self._servers[server].submit(draft.rest(), self._semaphores[server], self._paused.is_set)
        self._unanswered[server][number] = future
        future.add_done_callback(partial(self._on_answer, server, number))

    def _on_answer(self, server: int, number: int, future: Future[list[Completion]]) -> None:
        del self._unanswered[server][number]
        if not future.cancelled():
            self._outcomes.put((number, future.exception() or future.result()))  # type: ignore[arg-type]

    def _abort(self, number: int) -> None:
        self._drafts.pop(number, None)
        if (server := self._sent.pop(number, None)) is not None and (future := self._unanswered[server].get(number)):
            future.cancel()

    def _advance(self) -> bool:
        if not self._futures:
            return False
        arrived = [self._arrived.popleft() for _ in range(len(self._arrived))]
        if self._version is not None:  # these answers are trained on long before the close
            answered = {self._sent.get(number) for number, outcome in arrived if not isinstance(outcome, Exception)}
            for place, server in enumerate(self._servers):
                if place in answered:
                    server.require_same_weights()
        for number, outcome in arrived:
            self._receive(number, outcome)
        return True

    def _leave(self, error: BaseException | None) -> None:
        if error is None and self._version is None:
            for server in self._servers:
                server.require_same_weights()

    def _receive(self, number: int, outcome: Outcome) -> None:
        with self._listing:
            if (server := self._sent.pop(number, None)) is None:  # it was cancelled
                return
            if not isinstance(outcome, Exception):
                draft = self._drafts[number]
                if (whole := draft.extend(outcome[0], self._version)) is None:
                    return
                self._router.remember(draft.request.ids + whole.ids, draft.request.images, server)
                outcome = [whole]
            del self._drafts[number]
            self._end(number, outcome)
