"""A request that was started before its step, and what a checkpoint keeps of it."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from umbel.generation import Sampling
from umbel.report.jsonl import plain
from umbel.trainers.rollout.rewards import KnownReward
from umbel.types import Completion, Prompt, Sample, keyed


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
            self.sample.set_result(Sample.dated(self.request, result))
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
