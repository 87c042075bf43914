"""Submitting requests to a stream, waiting for their samples, and handing those to the hooks.

Prefetching under `max_staleness` calls the same `submit` some steps earlier, on a stream that stays open.
"""

import hashlib
import json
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
from umbel.generation.protocol import NO_GRAMMARS
from umbel.generation.stream import Stream
from umbel.learning.learner import Learner
from umbel.report.jsonl import plain
from umbel.rollouts.episodes import Episodes
from umbel.rollouts.rewards import BackgroundRewards, EarlyReward, KnownReward, RewardFunctions
from umbel.rollouts.sampler import Sampler
from umbel.types import Completion, Prompt, Sample, keyed
from umbel.utils.copies import are_equal, own_copy

_GRACE_SECONDS = 0.1  # Quick rewards finish within this time, so their timing does not change what is sampled.


class Pending(Future[Sample]):
    """The future of a submitted request. Asking for its result advances sampling until the request has finished.

    Attributes:
        early: The background reward calls that include this sample, and their results so far.
        is_claimed: Whether the sample has been handed to the hooks.
    """

    def __init__(self, request: Prompt, sampling: Sampling, advance: Callable[[list["Pending"]], None]) -> None:
        super().__init__()
        self.request, self._sampling, self._advance = request, sampling, advance
        self.early, self.is_claimed = EarlyReward(self), False

    def result(self, timeout: float | None = None) -> Sample:
        if not self.done():
            self._advance([self])
        return super().result(timeout)

    def cancel(self) -> bool:
        """Return False, because the step that the request belongs to needs its sample."""
        return False

    def finish(self, source: Future[Any]) -> None:
        """Complete this future with the outcome of an episode or of a single completion."""
        if source.cancelled():
            return
        if error := source.exception():
            self.set_exception(error)
        elif isinstance(result := source.result(), Completion):
            self.set_result(Sample.from_completion(self.request, result))
        else:
            self.set_result(result)

    def state_dict(self, reward_names: Sequence[str]) -> dict[str, Any]:
        """Return the finished sample for a checkpoint. JSON cannot hold every row, so a resume reads the row again."""
        sample = self.result()
        row = {"prompt": sample.prompt.row["prompt"]} if sample.transcript else {}  # An episode has its own prompt.
        return {
            "seed": self.request.seed,
            "digest": self._digest(),
            "sample": replace(sample, prompt=replace(sample.prompt, row=row)),
            "rewards": {reward_names[n]: each for n, each in self.early.rewards.copy().items() if not each.has_failed},
        }

    def restore(self, stored: Mapping[str, Any], oldest: int, reward_names: Sequence[str]) -> None:
        """Take a checkpoint's sample, unless its row or options have changed, or its version is before `oldest`."""
        sample, rewards = stored["sample"], stored["rewards"]
        if stored["digest"] == self._digest() and sample.policy_version >= oldest:
            sample.prompt = replace(sample.prompt, row={**self.request.row, **sample.prompt.row})
            self.set_result(sample)
            named = enumerate(reward_names)
            self.early.rewards = {number: KnownReward(*rewards[name]) for number, name in named if name in rewards}

    def _digest(self) -> str:
        request = self.request
        described = json.dumps([plain(request.row), repr(self._sampling)]).encode()
        return hashlib.blake2b(described + keyed(request.id_array, request.images).tobytes(), digest_size=8).hexdigest()


@dataclass
class _PrefetchStream:
    """The stream that stays open while the weights change."""

    stream: Stream
    driver: Driver
    sampling: Sampling
    version: int
    idle_counted_until: float
    thread_check: RemovableHandle


class Requests:
    """This rank's requests, from their submission until the hooks have taken their samples."""

    def __init__(self, learner: Learner, sampler: Sampler, episodes: Episodes | None, rewards: RewardFunctions) -> None:
        self._learner, self._sampler, self._episodes = learner, sampler, episodes
        self.rewards = BackgroundRewards(rewards, sampler.args, lambda: {"trainer_state": learner.get_state()})
        self._submitted: dict[int, Pending] = {}  # The key is the request's seed.
        self._stored: dict[int, Any] = {}
        self._constrained: set[int] = set()  # These are the seeds of the claimed samples that followed a grammar.
        self._prefetching: _PrefetchStream | None = None
        obstacle = sampler.sampling.grammar_obstacle if sampler.backend.has_stream else NO_GRAMMARS
        if obstacle and episodes and episodes.agent.may_need_grammars:
            what = "The run will stop if the harness asks for a JSON schema or forces a tool call"
            warnings.warn(f"{what}, because {obstacle}.", stacklevel=2)

    def submit(self, requests: Sequence[Prompt], is_ahead: bool, oldest: int = 0) -> list[Pending]:
        """Return a future for each request, and start those that have not been submitted before.

        Args:
            is_ahead: Whether the hooks will ask for these requests later. If so, their rewards start in the
                background, and under `max_staleness` they are prefetched. All other requests finish within this call.
            oldest: The oldest policy version that a sample from a checkpoint may have.
        """
        if is_ahead and self._prefetching and self._prefetching.sampling != self._sampling():
            raise ValueError("Sampling options cannot change once prefetching has started. Set `max_staleness=0`.")
        known = list(map(self._find, requests))
        if not (new := [request for request, pending in zip(requests, known, strict=True) if pending is None]):
            return list(filter(None, known))
        is_prefetch = is_ahead and self._sampler.args.max_staleness > 0
        with self._sampler.ready(new), self._driver(new, is_ahead, is_prefetch) as (driver, sampling):
            started = [Pending(request, sampling, self.wait) for request in new]
            for pending in started if is_prefetch else ():
                if stored := self._stored.pop(pending.request.seed, None):
                    pending.restore(stored, oldest, self.rewards.names)
            self._start([each for each in started if not each.done()], driver, is_prefetch)
            if is_ahead:
                self.rewards.start([each.early for each in started])
            if not is_prefetch:
                driver.wait(started)
        self._submitted |= {each.request.seed: each for each in started if is_ahead}
        in_order = iter(started)
        return [pending or next(in_order) for pending in known]

    def wait(self, futures: Sequence[Pending], rewarded: Sequence[Pending] = ()) -> None:
        """Advance prefetched requests until `futures` have their samples, and `rewarded` their background rewards."""
        if (opened := self._prefetching) is None:
            raise RuntimeError("These requests were abandoned when their rollouts were closed.")
        phase, stream = self._learner.stopwatch.phase, opened.stream
        with self._sampler.ready([each.request for each in futures]):
            if not stream.is_remote:
                stream.resume(self._learner.version)
            try:
                with phase("sampling"):
                    opened.driver.wait(futures)
                with phase("rewarding"):
                    wait(calls := {call for each in rewarded for call in each.early.calls}, _GRACE_SECONDS)
                    opened.driver.wait(calls, "calls of reward functions")
            finally:
                if not stream.is_remote:
                    stream.pause()  # This frees the KV cache for training.

    def collect(self, prompts: Sequence[Prompt]) -> list[Sample]:
        """Return a sample for each prompt. A prompt that was not submitted earlier is sampled now."""
        futures = self.submit(list(map(self._sampler.seeded, prompts)), is_ahead=False)
        if unfinished := [each for each in futures if not each.done()]:
            self.wait(unfinished)
        samples = list(map(self._claim, futures, prompts))
        self._constrained |= {each.prompt.seed for each in samples if each.completion.allowed is not None}
        if self._episodes and samples:
            self._episodes.deliver(samples, self._learner.metrics, self._sampler.is_evaluating)
        return samples

    def warn_of_dropped_masks(self, samples: Sequence[Sample]) -> None:
        """Warn if the hooks returned a sample without the grammar masks that it was collected with."""
        seeds, self._constrained = self._constrained, set()
        if any(each.prompt.seed in seeds and each.completion.allowed is None for each in samples):
            warnings.warn(
                "A hook dropped `Completion.allowed` from a sample that followed a grammar, so its tokens are trained "
                "as if they had been sampled freely. Pass `allowed` on, with None for each token that the hook wrote.",
                stacklevel=2,
            )

    def retire(self, requests: Sequence[Prompt]) -> None:
        """Forget requests whose hooks have run, and warn if the hooks did not use their samples."""
        futures = filter(None, (self._submitted.pop(each.seed, None) for each in requests))
        if unclaimed := [each for each in futures if not each.is_claimed]:
            if self._episodes:
                self._episodes.mark_delivered([each.result() for each in unclaimed])
            warnings.warn(
                "`generate` changed or skipped some prompts, so their prefetched samples are wasted and the step waits "
                "for new ones. Change the prompts in the dataset instead, or set `max_staleness=0`.",
                stacklevel=2,
            )

    def log_idle_time(self) -> None:
        """Log for how long the prefetch stream has had no work since the last call."""
        if opened := self._prefetching:
            now, busy, opened.driver.busy_seconds = time.monotonic(), opened.driver.busy_seconds, 0.0
            self._learner.metrics.mean("time/sampler_idle", max(now - opened.idle_counted_until - busy, 0.0))
            opened.idle_counted_until = now

    def finished(self) -> list[dict[str, Any]]:
        """Return the prefetched samples for a checkpoint, except those whose rewards still need a live environment."""
        needs_rewards = bool(self._episodes and self._episodes.agent.holds_live_objects)
        done = (each for each in self._submitted.values() if each.done() and each.exception() is None)
        kept = (each for each in done if not needs_rewards or self.rewards.has_all(each.early))
        return [each.state_dict(self.rewards.names) for each in kept]

    def reset(self, finished: Sequence[Mapping[str, Any]] = ()) -> None:
        """Forget all requests. If one of the `finished` samples is asked for later, it is not sampled again."""
        self.close()
        self._submitted, self._stored = {}, {each["seed"]: each for each in finished}

    def close(self) -> None:
        """Abandon the unfinished requests."""
        opened, self._prefetching, self._sampler.around_sync = self._prefetching, None, None
        self.rewards.close()
        if opened:
            opened.thread_check.remove()
            opened.driver.stop()
            opened.stream.abandon()

    def _sampling(self) -> Sampling:
        return self._sampler.stream_sampling(self._episodes.stop_ids if self._episodes else ())

    def _find(self, request: Prompt) -> Pending | None:
        pending = None if self._sampler.is_evaluating else self._submitted.get(request.seed)
        if pending is None or pending.is_claimed or pending.request.key != request.key:
            return None
        return None if self._episodes and not are_equal(pending.request.row, request.row) else pending

    def _start(self, futures: list[Pending], driver: Driver, is_prefetch: bool) -> None:
        requests = [each.request for each in futures]
        if self._episodes:
            sources: Sequence[Future[Any]] = self._episodes.start(requests, self._sampler, driver, is_prefetch)
        else:
            self._sampler.check_images(requests)
            sources = [driver.submit(Request.of(each)) for each in requests]
        for pending, source in zip(futures, sources, strict=True):
            source.add_done_callback(pending.finish)

    def _claim(self, pending: Pending, prompt: Prompt) -> Sample:
        pending.is_claimed, kept = True, pending.result()
        # The hooks get a copy, because a checkpoint after an error stores the original.
        own_prompt = replace(kept.prompt, row=own_copy(kept.prompt.row)) if self._episodes else prompt
        sample = replace(kept, prompt=own_prompt, extras={})
        self.rewards.offer(sample, pending.early)
        return sample

    @contextmanager
    def _driver(self, requests: list[Prompt], is_ahead: bool, is_prefetch: bool) -> Iterator[tuple[Driver, Sampling]]:
        """Yield the driver of the prefetch stream, or else that of a stream which closes with this block."""
        sampler, episodes, sampling = self._sampler, self._episodes, self._sampling()
        thread = episodes.agent.thread if episodes else TrainersThread()
        if is_prefetch:
            opened = self._prefetching = self._prefetching or self._open_prefetch_stream(sampling, thread)
            yield opened.driver, sampling
            return
        with sampler.open_stream(sampling, batch=() if episodes or is_ahead else requests) as stream:
            driver = Driver(thread, stream)
            try:
                yield driver, sampling
            finally:
                driver.stop()

    def _open_prefetch_stream(self, sampling: Sampling, thread: TrainersThread) -> _PrefetchStream:
        sampler, version = self._sampler, self._learner.version
        if sampler.hides_logprobs(sampling):
            raise ValueError(
                "`max_staleness` needs the sampler's log-probabilities, which this backend does not give under greedy "
                "decoding or `vllm_structured_outputs_regex`. Remove one of these options."
            )
        driver = Driver(thread, stream := sampler.open_stream(sampling))
        if stream.is_remote:
            stream.resume(version)
            driver.step_in_background()
            sampler.around_sync = self._pausing_servers
        check = sampler.keep_policy_to_this_thread()
        return _PrefetchStream(stream, driver, sampling, version, time.monotonic(), check)

    @contextmanager
    def _pausing_servers(self) -> Iterator[None]:
        """Pause the open requests while vLLM servers receive new weights, which also happens before an evaluation."""
        opened = self._prefetching
        if opened is None or opened.version == self._learner.version:
            yield
            return
        self._learner.ranks.run(opened.stream.pause)
        yield
        opened.version = self._learner.version
        opened.stream.resume(opened.version)
