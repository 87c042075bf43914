"""The metrics of a rollout: its lengths and rewards, and pass@k."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch

from umbel.config.options import require_choice
from umbel.config.sampling import SamplingConfig
from umbel.losses.advantages import reward_std
from umbel.rollouts.groups import SampleInfo
from umbel.utils.metrics import Metrics

TOTAL = "total"
_ROUNDING = 1e-6  # Rewards are weighted in fp32, in which 0.1 + 0.9 is less than 1.


@dataclass(frozen=True)
class Tally:
    """The number of a problem's completions that passed, and their total number."""

    passed: int
    count: int

    def pass_at(self, k: int) -> float:
        """Return the unbiased estimate of pass@k (arXiv 2107.03374): the share of k-subsets with at least one pass."""
        return 1 - math.comb(self.count - self.passed, k) / math.comb(self.count, k)


def pass_column(args: SamplingConfig, reward_names: Sequence[str]) -> int | None:
    """Return the index of the reward that decides a pass, or None if the weighted sum of all rewards decides."""
    if args.pass_reward is None:
        if args.pass_k and len(reward_names) > 1:
            raise _ambiguous_pass_error(f"the rewards {', '.join(map(repr, reward_names))}")
        return 0 if reward_names else None
    require_choice("pass_reward", args.pass_reward, (*reward_names, TOTAL))
    return reward_names.index(args.pass_reward) if args.pass_reward in reward_names else None


def _ambiguous_pass_error(rewards: str) -> ValueError:
    return ValueError(
        f"pass@k needs to know which of {rewards} measures correctness. Otherwise a format reward could make a "
        f"wrong answer pass. Set `pass_reward` to its name, or to {TOTAL!r} to compare the weighted sum of all rewards "
        "with `pass_threshold`."
    )


def tallies(
    groups: Iterable[list[SampleInfo]], size: int, args: SamplingConfig, reward_names: Sequence[str]
) -> dict[int, Tally]:
    """Count the passes of each row, among `size` requests.

    A completion that failed, got no reward or was dropped has not passed. A row is left out if the reward applies to
    none of its completions.
    """
    column, least = pass_column(args, reward_names), args.pass_threshold - _ROUNDING
    found = {}
    for group in groups:
        # Rewards from a hook have no names to choose by.
        if args.pass_reward is None and any(len(info.rewards) > 1 for info in group):
            raise _ambiguous_pass_error("the columns of `compute_rewards`")
        given = [info.reward if column is None else info.rewards[column] for info in group if not info.is_penalized]
        rewards = [reward for reward in given if reward is not None and not math.isnan(reward)]
        if rewards or any(info.has_crashed or info.is_penalized for info in group):
            found[group[0].row] = Tally(sum(reward >= least for reward in rewards), max(len(group), size))
    return found


def has_zero_variance(group: list[SampleInfo]) -> bool:
    return len({info.reward for info in group} - {None}) < 2


def log_pass_rates(metrics: Metrics, tallies: Mapping[int, Tally], counts: list[int]) -> None:
    if not tallies:
        warnings.warn("`pass_k` has no effect, because no completion of this evaluation has a reward.", stacklevel=2)
    for k in counts:
        metrics.ratio(f"pass@{k}", sum(tally.pass_at(k) for tally in tallies.values()), len(tallies))


def log_rollout(metrics: Metrics, groups: list[list[SampleInfo]], reward_names: list[str]) -> None:
    if not (infos := [info for group in groups for info in group if not info.has_crashed]):
        return
    terminated = [info.own_tokens for info in infos if info.finished]
    values = {
        "completions/clipped_ratio": 1 - len(terminated) / len(infos),
        "frac_reward_zero_std": sum(map(has_zero_variance, groups)) / len(groups),
    }
    for name, lengths in (("length", [info.own_tokens for info in infos]), ("terminated_length", terminated or [0])):
        values[f"completions/mean_{name}"] = sum(lengths) / len(lengths)
        values[f"completions/min_{name}"] = min(lengths)
        values[f"completions/max_{name}"] = max(lengths)

    # Unlike `entropy`, this includes the skipped groups, which are the ones whose diversity has collapsed.
    if reported := sum(info.surprisal[1] for info in infos):
        values["sampling/surprisal"] = sum(info.surprisal[0] for info in infos) / reported

    if reward_names:
        values["rewards/unscored_ratio"] = sum(info.reward is None for info in infos) / len(infos)
    raw = torch.tensor([info.rewards for info in infos], dtype=torch.float64).T
    series = {("reward", "reward_std"): raw.new_tensor([math.nan if i.reward is None else i.reward for i in infos])}
    series |= {(f"rewards/{name}/mean", f"rewards/{name}/std"): raw[row] for row, name in enumerate(reward_names)}
    for (mean_name, std_name), rewards in series.items():
        if not rewards.isnan().all():
            values[mean_name], values[std_name] = rewards.nanmean().item(), reward_std(rewards).item()
    for name, value in values.items():
        metrics.ratio(name, value, 1)
