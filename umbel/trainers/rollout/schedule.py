"""Which samples each optimizer step trains on, and when a new rollout is due."""

from collections.abc import Callable
from dataclasses import dataclass, field

from umbel.rollouts.groups import Rollout, SampleInfo


@dataclass(frozen=True)
class Batch:
    """The samples that answer `per_device_train_batch_size` consecutive requests."""

    rollout: Rollout
    infos: list[SampleInfo]


@dataclass(frozen=True)
class StepSamples:
    """What a step trains on.

    Attributes:
        fresh: The rollouts that have just been sampled.
        reused: The batches of those that later steps will train on.
    """

    batches: list[Batch]
    fresh: list[Rollout] = field(default_factory=list)
    reused: list[Batch] = field(default_factory=list)


@dataclass
class Schedule:
    """Deals out a rollout in `parts` equal parts, `iterations` times over, and then asks for the next.

    Groups stay together, so that their prompt is computed once.

    Attributes:
        group_size: The requests for each prompt.
        batch_size: The requests in a `Batch`. A part has one of those for each rank.
        dealt: How many parts have been dealt since training began.
        rollout: The rollout that has parts left to deal, if any.
    """

    parts: int
    iterations: int
    group_size: int
    batch_size: int
    dealt: int = 0
    rollout: Rollout | None = None

    def deal(self, count: int, new_rollout: Callable[[], Rollout]) -> StepSamples:
        batches, fresh = [], []
        for _ in range(count):
            if self.rollout is None:
                fresh.append(new_rollout())
            self.rollout = self.rollout or fresh[-1]
            batches += self._part(self.rollout, self.dealt)
            self.dealt += 1
            if not self._left():
                self.rollout = None
        later = range(self.dealt, self.dealt + min(self._left(), self.parts)) if fresh else ()
        return StepSamples(batches, fresh, [batch for number in later for batch in self._part(fresh[-1], number)])

    def _left(self) -> int:
        return -self.dealt % (self.parts * self.iterations)

    def _part(self, rollout: Rollout, number: int) -> list[Batch]:
        size = len(rollout.groups) * self.group_size // self.parts
        first = number % self.parts * size
        batches = [Batch(rollout, []) for _ in range(size // self.batch_size)]
        for group in rollout.groups[first // self.group_size : (first + size - 1) // self.group_size + 1]:
            for info in group:
                if 0 <= (request := info.group * self.group_size + info.member - first) < size:
                    batches[request // self.batch_size].infos.append(info)
        return batches
