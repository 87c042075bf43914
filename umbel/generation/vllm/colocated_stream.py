"""Streams for colocated vLLM: one for a rank that has its own instance, and one for ranks that share an instance."""

from typing import NamedTuple

from umbel.generation.protocol import Sampling
from umbel.generation.vllm.common import Outcome, VllmRequest
from umbel.generation.vllm.runner import Runner
from umbel.generation.vllm.stream import VllmStream
from umbel.utils.distributed import Ranks

_STEPS_PER_EXCHANGE = 4


class _Update(NamedTuple):
    """The requests that a rank has submitted and cancelled since its last step.

    Attributes:
        is_busy: Whether the rank has any unfinished request.
    """

    rank: int
    submitted: dict[int, VllmRequest]
    cancelled: list[int]
    is_busy: bool
    is_closed: bool


class ColocatedStream(VllmStream):
    """A stream in which each step adds the new requests to vLLM and samples one token for every running request."""

    def __init__(self, runner: Runner, sampling: Sampling, rank: int) -> None:
        super().__init__(sampling, runner.require_room)
        self._runner, self._rank = runner, rank
        self._submitted: dict[int, VllmRequest] = {}
        self._cancelled: list[int] = []
        self._running: dict[tuple[int, int], str] = {}  # maps (rank, request number) to the runner's request id

    def _send(self, number: int, request: VllmRequest) -> None:
        self._submitted[number] = request

    def _abort(self, number: int) -> None:
        if self._submitted.pop(number, None) is None:
            self._cancelled.append(number)

    def _advance(self) -> bool:
        update = self._take_update()
        self._work([update], steps=1)
        return update.is_busy

    def _clean_up(self, error: BaseException | None) -> None:
        self._runner.drop(self._running.values())

    def _take_update(self) -> _Update:
        with self._state_lock:
            update = _Update(self._rank, self._submitted, self._cancelled, bool(self._futures), self.is_closed)
            self._submitted, self._cancelled = {}, []
        return update

    def _work(self, group: list[_Update], steps: int) -> None:
        """Apply the group's updates and step vLLM. Ranks with the same updates make the same calls to vLLM."""
        for update in group:
            keys = [(update.rank, number) for number in update.cancelled]
            self._runner.drop([self._running.pop(key) for key in keys if key in self._running])
            for number, request in update.submitted.items():
                try:
                    self._running[update.rank, number] = self._runner.add(request)
                except Exception as error:  # such as a token id outside the vocabulary
                    if update.rank == self._rank:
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
    """A stream for ranks that share a tensor-parallel vLLM instance.

    Each step begins with an all-gather over all ranks, so no other collective may run while the stream is open. A rank
    that closes the stream keeps stepping until all ranks have closed it. An error on one rank is raised on all ranks.
    """

    def __init__(self, runner: Runner, sampling: Sampling, ranks: Ranks, group: slice) -> None:
        super().__init__(runner, sampling, ranks.rank)
        self._ranks, self._group = ranks, group

    def _advance(self) -> bool:
        # Report work while any rank is busy, because that rank blocks until this one takes its next step.
        return any(update.is_busy for update in self._step_together())

    def _clean_up(self, error: BaseException | None) -> None:
        try:
            if error is not None:
                # Send the error to the other ranks in place of this rank's update, unless it came from them.
                self._ranks.run(lambda: _raise(error))
            while not all(update.is_closed for update in self._step_together()):
                pass
        finally:
            super()._clean_up(error)

    def _step_together(self) -> list[_Update]:
        everyone = self._ranks.gather(lambda: [self._take_update()])
        self._work(everyone[self._group], _STEPS_PER_EXCHANGE)
        return everyone


def _raise(error: BaseException) -> None:
    raise error
