"""Per-turn advantages for episodes, in which a turn gets no credit for the rewards of earlier turns."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from umbel.losses.advantages import STD_FLOOR, center, reward_std
from umbel.types import Group, Sample


def turn_advantages(groups: list[Group], weight: float, scale: str) -> list[list[Tensor]]:
    """Return each sample's per-token advantages.

    The advantage of turn k is the episode's advantage minus the group-centered sum of the rewards of the turns before
    k.

    Args:
        weight: The weight of the turns' rewards in the total reward.
    """
    totals = [_table([torch.nan if each.reward is None else each.reward for each in g.samples]) for g in groups]
    advantages = []
    for group, total in zip(groups, totals, strict=True):
        deviation = 1.0 if scale == "none" else reward_std(total if scale == "group" else torch.cat(totals)) + STD_FLOOR
        most = max(len(_turn_rewards(sample)) for sample in group.samples)
        earlier = _table([_sums_before(_turn_rewards(sample), max(most, 1)) for sample in group.samples])
        table = (center(total[:, None] - weight * earlier, dim=0) / deviation).nan_to_num(0.0).float()
        advantages.append([_over_tokens(sample, row) for sample, row in zip(group.samples, table, strict=True)])
    return advantages


def _table(values: Sequence[object]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _turn_rewards(sample: Sample) -> list[float]:
    return [turn.reward or 0.0 for turn in sample.transcript.turns] if sample.transcript else []


def _sums_before(rewards: list[float], turns: int) -> list[float]:
    return list(accumulate(rewards + [0.0] * turns, initial=0.0))[:turns]


def _over_tokens(sample: Sample, by_turn: Tensor) -> Tensor:
    if sample.transcript is None:
        return by_turn[0]
    advantages = torch.zeros(sample.completion.length)
    for turn, advantage in zip(sample.transcript.turns, by_turn, strict=False):
        advantages[turn.start : turn.stop] = advantage
    return advantages
