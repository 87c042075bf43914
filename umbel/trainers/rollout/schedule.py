"""Which samples each optimizer step trains on, and when a new rollout is due."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import Any

from umbel.trainers.rollout.info import SampleInfo, collect
from umbel.types import Group
from umbel.utils.distributed import Ranks


@dataclass(eq=False)
class Rollout:
    """Groups that were sampled together.

    Attributes:
        groups: One for each prompt. They may differ in size, and be empty.
        units: What to train on, in parts that each stay in one pack. The rest still counts in the loss's denominators.
    """

    groups: list[list[SampleInfo]]
    units: list[list[SampleInfo]]

    @cached_property
    def infos(self) -> list[SampleInfo]:
        return [info for group in self.groups for info in group]

    @cached_property
    def unit_of(self) -> dict[SampleInfo, list[SampleInfo]]:
        return {info: unit for unit in self.units for info in unit}

    def state_dict(self, ranks: Ranks, is_wanted: bool) -> dict[str, Any]:
        numbers = {info: number for number, info in enumerate(self.infos)}
        return {
            "samples": collect(ranks, self.infos, is_wanted),
            "members": [[info.member for info in group] for group in self.groups],
            "units": [[numbers[info] for info in unit] for unit in self.units],
        }

    @classmethod
    def from_state(cls, state: Mapping[str, Any], ranks: Ranks, owners: list[int] | None = None) -> "Rollout":
        """Each rank keeps the tokens that it owns: by default, an equal share."""
        samples = state["samples"]
        owners = owners or [number * ranks.size // len(samples) for number in range(len(samples))]
        places = [(group, member) for group, members in enumerate(state["members"]) for member in members]
        infos = [SampleInfo.of(each, *place, owner) for each, place, owner in zip(samples, places, owners, strict=True)]
        for info in infos:
            info.sample = info.sample if info.owner == ranks.rank else None
        in_order = iter(infos)
        groups = [list(islice(in_order, len(members))) for members in state["members"]]
        return cls(groups, [[infos[number] for number in unit] for unit in state["units"]])


def whole_groups(ranks: Ranks, groups: list[list[SampleInfo]], is_wanted: bool = True) -> list[Group]:
    """With their tokens, on each rank on which that `is_wanted`. Empty ones are left out."""
    samples = iter(collect(ranks, [info for group in groups for info in group], is_wanted))
    return [Group(list(islice(samples, len(group)))) for group in groups if group and is_wanted]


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
