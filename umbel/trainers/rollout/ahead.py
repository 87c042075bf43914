"""This rank's requests that are sampled, and rewarded, before the hooks ask for them."""

import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.hooks import RemovableHandle

from umbel.episodes.driver import Driver
from umbel.episodes.threads import TrainersThread
from umbel.generation import Request, Sampling
from umbel.generation.stream import Stream
from umbel.learning.logs import RunLog
from umbel.rollouts.episodes import Episodes
from umbel.rollouts.pending import EarlyRewards, Ticket
from umbel.rollouts.sampler import Sampler
from umbel.types import Prompt, Sample
from umbel.utils.copies import are_equal, own_copy
from umbel.utils.distributed import Ranks

_GRACE_SECONDS = 0.1  # a quick reward must not decide how far the engine gets, or no run would repeat


@dataclass
class _Open:
    stream: Stream
    driver: Driver
    sampling: Sampling
    version: int
    counted_until: float
    guard: RemovableHandle | None


class Ahead:
    """The hooks still run in the trainer's thread, when their step comes. What they ask for is then ready.

    Args:
        version: Gives the policy's.
        outlasts_steps: Whether requests stay open while the weights change.
    """

    def __init__(
        self,
        sampler: Sampler,
        episodes: Episodes | None,
        rewards: EarlyRewards,
        version: Callable[[], int],
        outlasts_steps: bool,
        log: RunLog,
        ranks: Ranks,
    ) -> None:
        self._sampler, self._episodes, self._rewards, self._log, self._ranks = sampler, episodes, rewards, log, ranks
        self._version, self._outlasts_steps = version, outlasts_steps
        self._tickets: dict[int, Ticket] = {}  # by their requests' seeds
        self._stored: dict[int, Any] = {}
        self._open: _Open | None = None

    @property
    def runs_here(self) -> bool:
        """Whether sampling advances only while the trainer waits for it."""
        return not self._sampler.is_remote

    def lead(self, bound: int) -> int:
        """Return how many steps ahead the rollouts must be finished before the model trains."""
        if not self.runs_here:
            return 0
        # An open request would wait through training, while the time limit of the harness's client runs on.
        return bound if self._episodes and self._episodes.agent.has_deadlines else bound // 2

    @contextmanager
    def running(self, prompts: Sequence[Prompt]) -> Iterator[None]:
        """Around `start` and `wait`, in a session of the sampler. Every rank enters it together."""
        with self._sampler.ready(prompts):
            opened = self._open = self._open or self._opened()
            if opened.sampling != self._sampling():
                raise ValueError("An option of sampling was changed while requests were open. Set `max_staleness=0`.")
            if not self._outlasts_steps:
                with opened.stream:
                    try:
                        yield
                    finally:
                        opened.driver.stop()
                        self._open = None
            elif opened.stream.is_remote:
                yield
            else:
                opened.stream.resume(self._version())
                try:
                    yield
                finally:
                    opened.stream.pause()  # which gives training the cache's memory

    def start(self, requests: list[Prompt], oldest: int) -> None:
        """This rank's share of one rollout, unless it has been started. No stored sample may be older than `oldest`."""
        if not self._open or requests[0].seed in self._tickets:
            return
        tickets = [Ticket(each, self._open.sampling) for each in requests]
        for ticket in tickets:
            if stored := self._stored.pop(ticket.request.seed, None):
                ticket.restore(stored, oldest, self._rewards.names)
        new = [ticket for ticket in tickets if not ticket.sample.done()]
        for ticket, future in zip(new, self._started([each.request for each in new], self._open.driver), strict=True):
            future.add_done_callback(ticket.finish)
        self._tickets |= {ticket.request.seed: ticket for ticket in tickets}
        self._rewards.start(tickets)

    def wait(self, sampled: list[Prompt], rewarded: list[Prompt]) -> None:
        """Until the first requests have their samples, and the second their early rewards too."""
        assert self._open
        driver, phase = self._open.driver, self._log.stopwatch.phase
        with phase("sampling"):
            driver.wait(self._tickets[each.seed].sample for each in sampled)
        with phase("rewarding"):
            calls = {call for each in rewarded for call in self._tickets[each.seed].calls}
            wait(calls, _GRACE_SECONDS)
            driver.wait(calls, "calls of reward functions")
        if self._outlasts_steps:
            now, busy, driver.busy_seconds = time.monotonic(), driver.busy_seconds, 0.0
            self._log.metrics.mean("time/sampler_idle", max(now - self._open.counted_until - busy, 0.0))
            self._open.counted_until = now

    def claim(self, prompts: list[Prompt]) -> list[Sample | None]:
        """For each prompt that is one of the finished requests, its sample. Each is given out once."""
        samples = [self._claimed(prompt) for prompt in prompts]
        if self._episodes and (claimed := [sample for sample in samples if sample]):
            self._episodes.deliver(claimed, self._log.metrics)
        return samples

    def retire(self, requests: list[Prompt]) -> None:
        """Their step has taken what it wanted."""
        if unclaimed := [ticket for each in requests if not (ticket := self._tickets.pop(each.seed)).is_claimed]:
            if self._episodes:
                self._episodes.finish_with([ticket.sample.result() for ticket in unclaimed])
            warnings.warn(
                "`generate` changed or skipped some prompts, so what was sampled ahead for them is wasted, and their "
                "step waits. Change prompts in the data set, or set `max_staleness=0`.",
                stacklevel=2,
            )

    def state_dict(self) -> list[Any]:
        """Every rank's finished samples. One that is yet to be judged by its live environment is played again."""
        needs_rewards = bool(self._episodes and self._episodes.agent.holds_live_objects)

        def own() -> list[Any]:
            done = (each for each in self._tickets.values() if each.is_sampled)
            return [
                each.stored(self._rewards.names) for each in done if not needs_rewards or self._rewards.has_all(each)
            ]

        return self._ranks.gather(own) if self._outlasts_steps else []

    def load_state_dict(self, stored: Sequence[Mapping[str, Any]]) -> None:
        self.close()
        self._tickets, self._stored = {}, {each["seed"]: each for each in stored}

    def close(self) -> None:
        """Unfinished requests are given up."""
        opened, self._open = self._open, None
        self._rewards.close()
        self._sampler.around_sync = None
        if opened:
            if opened.guard:
                opened.guard.remove()
            opened.driver.stop()
            opened.stream.abandon()

    def _sampling(self) -> Sampling:
        return self._sampler.stream_sampling(self._episodes.stop_ids if self._episodes else ())

    def _opened(self) -> _Open:
        stream = self._sampler.open_stream(sampling := self._sampling())
        driver = Driver(self._episodes.agent.thread if self._episodes else TrainersThread(), stream)
        if self._outlasts_steps and stream.is_remote:
            stream.resume(self._version())
            driver.step_in_background()
            self._sampler.around_sync = self._paused
        guard = self._sampler.keep_policy_to_this_thread() if self._outlasts_steps else None
        return _Open(stream, driver, sampling, self._version(), time.monotonic(), guard)

    @contextmanager
    def _paused(self) -> Iterator[None]:
        """Servers get new weights before an evaluation too."""
        opened = self._open
        if opened is None or opened.version == self._version():
            yield
            return
        self._ranks.run(opened.stream.pause)
        yield
        opened.version = self._version()
        opened.stream.resume(opened.version)

    def _started(self, requests: list[Prompt], driver: Driver) -> Sequence[Future[Any]]:
        if self._episodes:
            return self._episodes.start(self._episodes.prepared(requests, self._sampler, True), driver)
        return [driver.submit(Request.of(each)) for each in requests]

    def _claimed(self, prompt: Prompt) -> Sample | None:
        ticket = self._tickets.get(prompt.seed)
        if ticket is None or ticket.is_claimed or not ticket.is_sampled or ticket.request.key != prompt.key:
            return None
        if self._episodes and not are_equal(ticket.request.row, prompt.row):
            return None
        ticket.is_claimed = True
        self._sampler.seeded(prompt)  # so that a hook's further turn draws afresh
        # A copy, since a checkpoint after an error stores the ticket's own.
        sample = replace(kept := ticket.sample.result(), extras={})
        sample.prompt = replace(kept.prompt, row=own_copy(kept.prompt.row)) if self._episodes else prompt
        self._rewards.offer(sample, ticket)
        return sample
