"""Every rank knows a few numbers about each sample. Only one holds its tokens, and hands them on when needed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from umbel.scoring.packing import Size
from umbel.types import Group, Sample
from umbel.utils.distributed import Ranks


@dataclass(eq=False, slots=True)
class SampleInfo:
    """What a step is planned on.

    Attributes:
        group: The number of its group in the rollout.
        member: Which of that group's requests it answers.
        owner: The rank that holds its tokens.
        sizes: Of each of its sequences.
        own_tokens: How many tokens the policy wrote.
        surprisal: The sum of minus the sampler's log-probabilities of those, and how many of them it reported.
        advantage: The scalar, or with one for each token, the largest in size.
        sample: On its owner, the sample itself.
    """

    group: int
    member: int
    owner: int
    row: int
    sizes: tuple[Size, ...]
    own_tokens: int
    finished: bool
    surprisal: tuple[float, int]
    rewards: tuple[float, ...]
    reward: float | None
    version: int
    advantage: float
    has_token_advantages: bool
    has_crashed: bool = False
    is_penalized: bool = False
    sample: Sample | None = None

    @classmethod
    def of(cls, sample: Sample, group: int, member: int, owner: int) -> "SampleInfo":
        logprobs, advantages = sample.completion.logprob_array, sample.advantage.flatten()
        reported = np.empty(0) if logprobs is None else logprobs[sample.mask_array & np.isfinite(logprobs)]
        return cls(
            group,
            member,
            owner,
            row=sample.prompt.index,
            sizes=tuple(map(Size.of, sample.pairs)),
            own_tokens=int(np.count_nonzero(sample.mask_array)),
            finished=sample.completion.finished,
            surprisal=(-float(reported.sum(dtype=np.float64)), len(reported)),
            rewards=sample.rewards,
            reward=sample.reward,
            version=sample.policy_version,
            advantage=advantages[advantages.abs().argmax()].item() if len(advantages) else 0.0,
            has_token_advantages=sample.advantage.dim() > 0,
            has_crashed=sample.has_crashed,
            is_penalized=sample.is_penalized,
            sample=sample,
        )

    @property
    def length(self) -> int:
        """Of all its prompts and completions."""
        return sum(size.prompt + size.completion for size in self.sizes)

    @property
    def held(self) -> Sample:
        """The sample, on its owner."""
        assert self.sample is not None
        return self.sample


def announce(ranks: Ranks, mine: list[SampleInfo]) -> list[SampleInfo]:
    """Every rank's infos, in the order of the ranks."""
    own = iter(mine)
    everyones = ranks.gather(lambda: [replace(info, sample=None) for info in mine])
    return [next(own) if info.owner == ranks.rank else info for info in everyones]


def held_here(infos: Iterable[SampleInfo]) -> list[Sample]:
    return [info.sample for info in infos if info.sample is not None]


def hand_over(ranks: Ranks, shares: list[list[SampleInfo]]) -> None:
    """Make each rank the owner of its share."""
    moving = [[info for info in share if info.owner != rank] for rank, share in enumerate(shares)]
    if not any(moving):
        return
    received = [iter(parcel) for parcel in ranks.send(list(map(held_here, moving)))]
    for rank, infos in enumerate(moving):
        for info in infos:
            info.sample, info.owner = next(received[info.owner]) if rank == ranks.rank else None, rank


def collect(ranks: Ranks, infos: list[SampleInfo], is_wanted: bool = True) -> list[Sample]:
    """All the samples, on each rank on which that `is_wanted`. Their owners keep them."""
    mine = held_here(infos)
    received = [
        iter(parcel) for parcel in ranks.send([mine if wants else [] for wants in ranks.gather(lambda: [is_wanted])])
    ]
    return [next(received[info.owner]) for info in infos] if is_wanted else []


@dataclass(eq=False)
class Rollout:
    """Groups that were sampled together.

    Attributes:
        groups: One for each prompt. They may differ in size, and be empty.
        units: What to train on, in parts that each stay in one pack. The rest still counts in the loss's denominators.
        sampled_tokens: The number of prompt and completion tokens that were sampled for it, also in discarded groups.
    """

    groups: list[list[SampleInfo]]
    units: list[list[SampleInfo]]
    sampled_tokens: int = 0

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


def renumbered(groups: list[list[SampleInfo]]) -> list[list[SampleInfo]]:
    """Number groups from several sampling calls as those of one rollout."""
    if not any(groups):
        raise ValueError("`generate` returned no sample for a whole rollout. Keep at least one.")
    for number, group in enumerate(groups):
        for info in group:
            info.group = number
    return groups
