"""What is logged about a rollout's completions and rewards."""

import math
import warnings
from collections.abc import Mapping

import torch

from umbel.losses.advantages import reward_std
from umbel.trainers.rollout.info import SampleInfo
from umbel.trainers.rollout.pass_rates import Tally
from umbel.utils.metrics import Metrics


def is_flat(group: list[SampleInfo]) -> bool:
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
        "frac_reward_zero_std": sum(map(is_flat, groups)) / len(groups),
    }
    for name, lengths in (("length", [info.own_tokens for info in infos]), ("terminated_length", terminated or [0])):
        values[f"completions/mean_{name}"] = sum(lengths) / len(lengths)
        values[f"completions/min_{name}"] = min(lengths)
        values[f"completions/max_{name}"] = max(lengths)

    # Unlike `entropy`, this sees the groups that were skipped, which are the ones that have collapsed.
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
