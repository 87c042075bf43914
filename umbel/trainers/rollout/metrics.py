"""What is logged about a rollout's completions and rewards."""

import math

import torch

from umbel.losses.advantages import reward_std
from umbel.trainers.rollout.groups import is_flat
from umbel.types import Group


def rollout_metrics(groups: list[Group], reward_names: list[str]) -> dict[str, float]:
    samples = [sample for group in groups for sample in group.samples]
    lengths = [sum(sample.loss_mask) for sample in samples]
    terminated = [length for length, sample in zip(lengths, samples, strict=True) if sample.completion.finished]
    metrics = {
        "completions/clipped_ratio": 1 - len(terminated) / len(samples),
        "frac_reward_zero_std": sum(map(is_flat, groups)) / len(groups),
    }
    for name, values in (("length", lengths), ("terminated_length", terminated or [0])):
        metrics[f"completions/mean_{name}"] = sum(values) / len(values)
        metrics[f"completions/min_{name}"] = min(values)
        metrics[f"completions/max_{name}"] = max(values)

    # Unlike `entropy`, this sees the groups that were skipped, which are the ones that have collapsed.
    reported = (zip(s.completion.logprobs, s.loss_mask, strict=True) for s in samples if s.completion.logprobs)
    if logprobs := [value for row in reported for value, is_own in row if is_own and math.isfinite(value)]:
        metrics["sampling/surprisal"] = -sum(logprobs) / len(logprobs)

    raw = torch.tensor([sample.rewards for sample in samples]).T
    series = {("reward", "reward_std"): torch.cat([group.rewards for group in groups])}
    series |= {(f"rewards/{name}/mean", f"rewards/{name}/std"): raw[row] for row, name in enumerate(reward_names)}
    for (mean_name, std_name), rewards in series.items():
        if not rewards.isnan().all():
            metrics[mean_name], metrics[std_name] = rewards.nanmean().item(), reward_std(rewards).item()
    return metrics
