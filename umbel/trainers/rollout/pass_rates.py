"""pass@k: the chance that at least one of k completions of a problem passes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from umbel.trainers.base.options import require_choice
from umbel.trainers.rollout.info import SampleInfo
from umbel.trainers.rollout.sampling_config import SamplingConfig

TOTAL = "total"
_ROUNDING = 1e-6  # rewards are weighted in fp32, in which 0.1 + 0.9 falls short of 1


@dataclass(frozen=True)
class Tally:
    """How many of a problem's completions passed."""

    passed: int
    count: int

    def pass_at(self, k: int) -> float:
        """The share of the sets of k completions that hold a pass, which is unbiased (arXiv 2107.03374)."""
        return 1 - math.comb(self.count - self.passed, k) / math.comb(self.count, k)


def pass_column(args: SamplingConfig, reward_names: Sequence[str]) -> int | None:
    """Return the index of the reward that decides a pass, or None for the weighted sum of all."""
    if args.pass_reward is None:
        if args.pass_k and len(reward_names) > 1:
            raise _undecided(f"the rewards {', '.join(map(repr, reward_names))}")
        return 0 if reward_names else None
    require_choice("pass_reward", args.pass_reward, (*reward_names, TOTAL))
    return reward_names.index(args.pass_reward) if args.pass_reward in reward_names else None


def _undecided(rewards: str) -> ValueError:
    return ValueError(
        f"pass@k needs to know which of {rewards} tells a correct answer, or a reward for the format could make a "
        f"wrong answer pass. Set `pass_reward` to its name, or to {TOTAL!r} to compare the weighted sum of all rewards "
        "with `pass_threshold`."
    )


def tallies(
    groups: Iterable[list[SampleInfo]], size: int, args: SamplingConfig, reward_names: Sequence[str]
) -> dict[int, Tally]:
    """By row, for groups of `size` requests. Whatever failed, got no reward or was dropped has not passed.

    A row is left out if the reward applies to none of its completions.
    """
    column, least = pass_column(args, reward_names), args.pass_threshold - _ROUNDING
    found = {}
    for group in groups:
        if args.pass_reward is None and any(len(info.rewards) > 1 for info in group):  # these have no names
            raise _undecided("the columns of `compute_rewards`")
        given = [info.reward if column is None else info.rewards[column] for info in group if not info.is_penalized]
        rewards = [reward for reward in given if reward is not None and not math.isnan(reward)]
        if rewards or any(info.has_crashed or info.is_penalized for info in group):
            found[group[0].row] = Tally(sum(reward >= least for reward in rewards), max(len(group), size))
    return found
