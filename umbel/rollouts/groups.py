"""Samples across ranks. Every rank has a summary of each sample, but only one rank holds its tokens."""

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
    """The summary of a sample that every rank holds, and from which a step is planned.

    Attributes:
        group: The index of the sample's group in the rollout.
        member: The index, within that group, of the request that the sample answers.
        owner: The rank that holds the sample's tokens.
        sizes: The size of each of the sample's sequences.
        own_tokens: The number of tokens that the policy wrote.
        surprisal: The negative sum of the sampler's log-probabilities of those tokens, and how many values it sums.
        advantage: The scalar advantage, or the per-token advantage of the largest magnitude.
        sample: The sample itself on its owner, and None on other ranks.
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
        """The total number of prompt and completion tokens in the sample's sequences."""
        return sum(size.prompt + size.completion for size in self.sizes)

    @property
    def held(self) -> Sample:
        """The sample itself. Only its owner may read this."""
        assert self.sample is not None
        return self.sample


def gather_infos(ranks: Ranks, mine: list[SampleInfo]) -> list[SampleInfo]:
    """Return the infos of all ranks, in rank order."""
    own = iter(mine)
    everyones = ranks.gather(lambda: [replace(info, sample=None) for info in mine])
    return [next(own) if info.owner == ranks.rank else info for info in everyones]


def local_samples(infos: Iterable[SampleInfo]) -> list[Sample]:
    return [info.sample for info in infos if info.sample is not None]


def transfer_samples(ranks: Ranks, shares: list[list[SampleInfo]]) -> None:
    """Send samples between ranks, so that each rank owns the samples in its share."""
    moving = [[info for info in share if info.owner != rank] for rank, share in enumerate(shares)]
    if not any(moving):
        return
    received = [iter(parcel) for parcel in ranks.send(list(map(local_samples, moving)))]
    for rank, infos in enumerate(moving):
        for info in infos:
            info.sample, info.owner = next(received[info.owner]) if rank == ranks.rank else None, rank


def collect(ranks: Ranks, infos: list[SampleInfo], is_wanted: bool = True) -> list[Sample]:
    """Return all the samples on each rank that passes `is_wanted`, and none on the others. The owners do not change."""
    mine = local_samples(infos)
    received = [
        iter(parcel) for parcel in ranks.send([mine if wants else [] for wants in ranks.gather(lambda: [is_wanted])])
    ]
    return [next(received[info.owner]) for info in infos] if is_wanted else []


@dataclass(eq=False)
class Rollout:
    """The groups that were sampled together.

    Attributes:
        groups: One group for each prompt. Groups may differ in size, and may be empty.
        units: The samples to train on, in units that each stay in one pack. The other samples still count in the
            denominators of the loss.
        sampled_tokens: The number of prompt and completion tokens that were sampled, including those of discarded
            groups.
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
        """Rebuild a rollout from its `state_dict`.

        Each rank keeps the samples that it owns, by default an equal share.
        """
        samples = state["samples"]
        owners = owners or [number * ranks.size // len(samples) for number in range(len(samples))]
        keys = [(group, member) for group, members in enumerate(state["members"]) for member in members]
        infos = [SampleInfo.of(each, *key, owner) for each, key, owner in zip(samples, keys, owners, strict=True)]
        for info in infos:
            info.sample = info.sample if info.owner == ranks.rank else None
        in_order = iter(infos)
        groups = [list(islice(in_order, len(members))) for members in state["members"]]
        return cls(groups, [[infos[number] for number in unit] for unit in state["units"]])


def whole_groups(ranks: Ranks, groups: list[list[SampleInfo]], is_wanted: bool = True) -> list[Group]:
    """Return the nonempty groups with their whole samples, on each rank that passes `is_wanted`."""
    samples = iter(collect(ranks, [info for group in groups for info in group], is_wanted))
    return [Group(list(islice(samples, len(group)))) for group in groups if group and is_wanted]


def renumbered(groups: list[list[SampleInfo]]) -> list[list[SampleInfo]]:
    """Renumber groups from several sampling calls, so that they form one rollout."""
    if not any(groups):
        raise ValueError("`generate` returned no sample for a whole rollout. Keep at least one.")
    for number, group in enumerate(groups):
        for info in group:
            info.group = number
    return groups
