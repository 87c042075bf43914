"""Requests that have been submitted, and the reward calls that start in the background as those finish."""

import hashlib
import itertools
import json
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial
from multiprocessing.pool import ThreadPool
from typing import Any

from umbel.config.sampling import SamplingConfig
from umbel.generation import Sampling
from umbel.report.jsonl import plain
from umbel.rewards.runner import calls_at_once, is_thread_safe, runs_in_background
from umbel.rollouts.rewards import KnownReward, RewardFunctions
from umbel.types import Completion, Prompt, Sample, keyed
from umbel.utils.calls import thread_pool
from umbel.utils.copies import are_equal


@dataclass(eq=False)
class Ticket:
    """Its sample, and each of its rewards, come in from other threads.

    Attributes:
        rewards: By the function's number, those that have come in.
        calls: Of reward functions, in which it has a part.
    """

    request: Prompt
    sampling: Sampling
    sample: Future[Sample] = field(default_factory=Future)
    rewards: dict[int, KnownReward] = field(default_factory=dict)
    calls: list[Future[None]] = field(default_factory=list)
    is_claimed: bool = False

    @property
    def is_sampled(self) -> bool:
        return self.sample.done() and self.sample.exception() is None

    def finish(self, future: Future[Any]) -> None:
        """With an episode's sample, or a completion."""
        if future.cancelled():
            return
        if error := future.exception():
            self.sample.set_exception(error)
        elif isinstance(result := future.result(), Completion):
            self.sample.set_result(Sample.from_completion(self.request, result))
        else:
            self.sample.set_result(result)

    def stored(self, reward_names: Sequence[str]) -> dict[str, Any]:
        """The row is read again on a resume, since JSON could not hold all of it. An episode has its own prompt."""
        sample = self.sample.result()
        row = {"prompt": sample.prompt.row["prompt"]} if sample.transcript else {}
        return {
            "seed": self.request.seed,
            "digest": self._digest(),
            "sample": replace(sample, prompt=replace(sample.prompt, row=row)),
            "rewards": {reward_names[n]: each for n, each in self.rewards.copy().items() if not each.has_failed},
        }

    def restore(self, stored: Mapping[str, Any], oldest: int, reward_names: Sequence[str]) -> None:
        """Unless the resumed run has another row or other options, or allows no version before `oldest`."""
        sample, rewards = stored["sample"], stored["rewards"]
        if stored["digest"] == self._digest() and sample.policy_version >= oldest:
            sample.prompt = replace(sample.prompt, row={**self.request.row, **sample.prompt.row})
            self.sample.set_result(sample)
            self.rewards = {n: KnownReward(*rewards[name]) for n, name in enumerate(reward_names) if name in rewards}

    def _digest(self) -> str:
        request = self.request
        described = json.dumps([plain(request.row), repr(self.sampling)]).encode()
        return hashlib.blake2b(described + keyed(request.id_array, request.images).tobytes(), digest_size=8).hexdigest()


class EarlyRewards:
    """A call covers the completions that it would have later: `reward_batch_size` in a row, or a rank's all.

    Args:
        shared: Gives the keywords that every call gets.
    """

    def __init__(self, rewards: RewardFunctions, args: SamplingConfig, shared: Callable[[], dict[str, Any]]) -> None:
        self._rewards, self._args, self._shared = rewards, args, shared
        self._pools: dict[int, ThreadPool] = {}
        self._lock = threading.Lock()
        self._may_start = True
        self._calls = itertools.count()
        self._failure: tuple[int, Exception] | None = None
        self.names = rewards.names[: len(rewards.given)]

    @property
    def numbers(self) -> list[int]:
        """Of the functions that allow it. Without staleness, those that get pieces and run in threads anyway."""
        policy, is_stale = self._args.reward_policy, self._args.max_staleness > 0
        return [
            number
            for number, function in enumerate(self._rewards.given)
            if self._may_start and is_thread_safe(function)
            if is_stale or (policy.batch_size and runs_in_background(function, policy))
        ]

    def start(self, tickets: list[Ticket]) -> None:
        policy = self._args.reward_policy
        size = policy.batch_size or len(tickets)
        for number in self.numbers:
            if number not in self._pools:
                self._pools[number] = thread_pool(calls_at_once(self._rewards.given[number], policy))
            for start in range(0, len(tickets), size):
                if part := [each for each in tickets[start : start + size] if number not in each.rewards]:
                    self._call_when_sampled(number, part)

    def has_all(self, ticket: Ticket) -> bool:
        return ticket.sample.result().has_failed or len(ticket.rewards) == len(self._rewards.given)

    def offer(self, sample: Sample, ticket: Ticket) -> None:
        """The ticket's rewards stand for those of its copy `sample`, unless a hook changes what they were given for."""
        kept = ticket.sample.result()

        def rewards_now() -> dict[int, KnownReward]:
            has_same_tokens = sample.completion is kept.completion and sample.mask_array is kept.mask_array
            if has_same_tokens and not sample.extras and are_equal(sample.prompt.row, kept.prompt.row):
                return ticket.rewards
            self._give_up()
            return {}

        if ticket.rewards:
            self._rewards.known[sample] = rewards_now

    def close(self) -> None:
        with self._lock:
            pools, self._pools = self._pools, {}
        for pool in pools.values():
            pool.terminate()

    def _give_up(self) -> None:
        if self._may_start:
            self._may_start = False
            warnings.warn(
                "A hook changes samples before they are rewarded, so the reward functions cannot start early. Change "
                "samples after `compute_rewards`.",
                stacklevel=2,
            )

    def _call_when_sampled(self, number: int, part: list[Ticket]) -> None:
        call, waiting, pool = Future[None](), {ticket.sample for ticket in part}, self._pools[number]
        order = next(self._calls)

        def on_sampled(sample: Future[Sample]) -> None:
            with self._lock:
                waiting.remove(sample)
                if not waiting and self._pools.get(number) is pool:
                    work = partial(self._call, number, part, order)
                    pool.apply_async(work, callback=call.set_result, error_callback=call.set_exception)

        for ticket in part:
            ticket.calls.append(call)
            ticket.sample.add_done_callback(on_sampled)

    def _call(self, number: int, part: list[Ticket], order: int) -> None:
        # The run will end before this call's step, and it may be paid for.
        if self._failure and self._failure[0] < order:
            raise self._failure[1]
        if not (part := [ticket for ticket in part if not ticket.sample.result().has_failed]):
            return
        try:
            rewards = self._rewards.call_one(number, [ticket.sample.result() for ticket in part], self._shared())
        except Exception as error:
            self._failure = order, error
            raise
        for ticket, reward in zip(part, rewards, strict=True):
            ticket.rewards[number] = reward
