"""A stream on vLLM servers. Each request goes out as it comes, and a step only collects the answers."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from umbel.generation.protocol import Sampling
from umbel.generation.vllm.calls import Outcomes
from umbel.generation.vllm.common import Outcome, VllmRequest
from umbel.generation.vllm.routing import Router
from umbel.generation.vllm.server import VllmServer
from umbel.generation.vllm.stream import VllmStream

_OPEN_REQUESTS = 512  # at all servers together: each takes a socket, and a process often has only 1024
_STEP_SECONDS = 0.02


class ServerStream(VllmStream):
    """Closing it raises if a server has changed its weights meanwhile."""

    def __init__(
        self, servers: Sequence[VllmServer], sampling: Sampling, require_room: Callable[[int], None], rank: int
    ) -> None:
        super().__init__(sampling, require_room)
        self._servers = servers
        self._outcomes: Outcomes = SimpleQueue()
        self._calls = [server.calls(self._outcomes, max(_OPEN_REQUESTS // len(servers), 1)) for server in servers]
        self._router = Router(first=rank)  # or ranks with one prompt each would all use one server
        self._sent: dict[int, tuple[VllmRequest, int]] = {}  # each with its server

    def _send(self, number: int, request: VllmRequest) -> None:
        server = self._router.choose(request.ids, request.images, [calls.load for calls in self._calls])
        self._sent[number] = request, server
        self._calls[server].send(number, request)

    def _abort(self, number: int) -> None:
        if sent := self._sent.pop(number, None):
            self._calls[sent[1]].abort(number)

    def _advance(self) -> bool:
        if not self._futures:
            return False
        with suppress(Empty):
            self._receive(*self._outcomes.get(timeout=_STEP_SECONDS))
            while True:
                self._receive(*self._outcomes.get_nowait())
        return True

    def _leave(self, error: BaseException | None) -> None:
        for calls in self._calls:
            calls.close()
        if error is None:
            for server in self._servers:
                server.require_same_weights()

    def _receive(self, number: int, outcome: Outcome) -> None:
        with self._listing:
            if (sent := self._sent.pop(number, None)) and not isinstance(outcome, Exception):
                request, server = sent
                self._router.remember(request.ids + outcome[0].ids, request.images, server)
        self._end(number, outcome)
