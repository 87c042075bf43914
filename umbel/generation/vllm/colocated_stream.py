"""Streams on the vLLM engine in this process: one for a rank's own engine, and one for an engine that ranks share."""

from typing import NamedTuple

from umbel.generation.protocol import Sampling
from umbel.generation.vllm.common import Outcome, VllmRequest
from umbel.generation.vllm.runner import Runner
from umbel.generation.vllm.stream import VllmStream
from umbel.utils.distributed import Ranks

_STEPS_PER_EXCHANGE = 4


class _News(NamedTuple):
    """What has happened on a rank since its last step. `is_busy` is whether it has any request unanswered."""

    rank: int
    submitted: dict[int, VllmRequest]
    cancelled: list[int]
    is_busy: bool
    is_closed: bool


class ColocatedStream(VllmStream):
    """Each step adds the new requests to the engine, and draws a token for all."""

    def __init__(self, runner: Runner, sampling: Sampling, rank: int) -> None:
        super().__init__(sampling, runner.require_room)
        self._runner, self._rank = runner, rank
        self._submitted: dict[int, VllmRequest] = {}
        self._cancelled: list[int] = []
        self._running: dict[tuple[int, int], str] = {}  # the runner's name, by rank and number

    def _send(self, number: int, request: VllmRequest) -> None:
        self._submitted[number] = request

    def _abort(self, number: int) -> None:
        if self._submitted.pop(number, None) is None:
            self._cancelled.append(number)

    def _advance(self) -> bool:
        news = self._news()
        self._work([news], steps=1)
        return news.is_busy

    def _leave(self, error: BaseException | None) -> None:
        self._runner.drop(self._running.values())

    def _news(self) -> _News:
        with self._listing:
            news = _News(self._rank, self._submitted, self._cancelled, bool(self._futures), self.is_closed)
            self._submitted, self._cancelled = {}, []
        return news

    def _work(self, group: list[_News], steps: int) -> None:
        """Given the same news, the ranks of a group make the same calls to their engine."""
        for news in group:
            keys = [(news.rank, number) for number in news.cancelled]
            self._runner.drop([self._running.pop(key) for key in keys if key in self._running])
            for number, request in news.submitted.items():
                try:
                    self._running[news.rank, number] = self._runner.add(request)
                except Exception as error:  # such as an id that the model lacks
                    if news.rank == self._rank:
                        self._end(number, error)
        for _ in range(steps if self._running else 0):
            self._runner.step()
        for (rank, number), name in list(self._running.items()):
            if self._runner.has_answered(name):
                if rank == self._rank:
                    self._end(number, self._outcome(name))
                self._runner.drop([self._running.pop((rank, number))])

    def _outcome(self, name: str) -> Outcome:
        try:
            return self._runner.read(name)
        except FloatingPointError as error:
            return error


class TensorParallelStream(ColocatedStream):
    """Each step begins with an exchange between all ranks, so no other collective may run while it is open.

    A rank that closes it goes on stepping until all have. An error that ends it on one rank is raised on all.
    """

    def __init__(self, runner: Runner, sampling: Sampling, ranks: Ranks, group: slice) -> None:
        super().__init__(runner, sampling, ranks.rank)
        self._ranks, self._group = ranks, group

    def _advance(self) -> bool:
        # While any rank is busy, it waits for this one's next step, which must therefore not be put off.
        return any(news.is_busy for news in self._step_together())

    def _leave(self, error: BaseException | None) -> None:
        try:
            if error is not None:
                # The others get it in place of this rank's news, unless it came from them.
                self._ranks.run(lambda: _raise(error))
            while not all(news.is_closed for news in self._step_together()):
                pass
        finally:
            super()._leave(error)

    def _step_together(self) -> list[_News]:
        everyone = self._ranks.gather(lambda: [self._news()])
        self._work(everyone[self._group], _STEPS_PER_EXCHANGE)
        return everyone


def _raise(error: BaseException) -> None:
    raise error
