"""Which completions each optimizer step trains on, and when a new rollout is due."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from umbel.types import Group, Sample


@dataclass(eq=False)
class Rollout:
    """Every rank holds the whole of it. Ranks divide only the computation.

    Attributes:
        kept: The samples to train on. The others still count in the loss's denominators.
    """

    groups: list[Group]
    kept: set[Sample]

    @cached_property
    def samples(self) -> list[Sample]:
        return [sample for group in self.groups for sample in group.samples]

    @cached_property
    def group_of(self) -> dict[Sample, Group]:
        return {sample: group for group in self.groups for sample in group.samples}


@dataclass(frozen=True)
class Slot:
    """The samples of one nominal micro-batch on every rank."""

    rollout: Rollout
    samples: list[Sample]


@dataclass
class Schedule:
    """Deals out a rollout in `slots` equal parts, `iterations` times over, and then asks for the next.

    Groups stay together, so that their prompt is computed once.

    Attributes:
        dealt: How many slots have been dealt since training began.
        rollout: The rollout that has slots left to deal, if any.
    """

    slots: int
    iterations: int
    dealt: int = 0
    rollout: Rollout | None = None

    def deal(self, count: int, new_rollout: Callable[[], Rollout]) -> list[Slot]:
        slots = []
        for _ in range(count):
            self.rollout = self.rollout or new_rollout()
            slots.append(self._slot(self.rollout, self.dealt))
            self.dealt += 1
            if not self._left():
                self.rollout = None
        return slots

    def upcoming(self) -> list[Slot]:
        """The distinct slots of the current rollout that later steps will train on."""
        if self.rollout is None:
            return []
        return [self._slot(self.rollout, self.dealt + ahead) for ahead in range(min(self._left(), self.slots))]

    def _left(self) -> int:
        return -self.dealt % (self.slots * self.iterations)

    def _slot(self, rollout: Rollout, ticket: int) -> Slot:
        size = len(rollout.samples) // self.slots
        start = ticket % self.slots * size
        return Slot(rollout, rollout.samples[start : start + size])
