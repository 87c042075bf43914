"""Making a rollout: running the hooks from prompts to advantages, across ranks, and checking what they return."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from operator import length_hint
from typing import Protocol

import torch
from torch import Tensor

from umbel.losses import total_rewards
from umbel.trainers.rollout.rewards import RewardFunctions
from umbel.trainers.rollout.schedule import Rollout
from umbel.types import Group, Prompt, Sample
from umbel.utils.distributed import Ranks
from umbel.utils.metrics import Stopwatch
from umbel.utils.seeds import derive_seed, seeded


class SamplingHooks(Protocol):
    def generate(self, prompts: list[Prompt]) -> list[Sample]: ...
    def compute_rewards(self, samples: list[Sample]) -> Tensor: ...


class AdvantageHooks(Protocol):
    def compute_advantages(self, groups: list[Group]) -> Tensor | Sequence[Sequence[Tensor | float]]: ...
    def select_samples(self, groups: list[Group]) -> list[Sample]: ...


@dataclass
class GroupMaker:
    """No hook takes part in a collective, so whatever one does, it cannot leave the ranks out of step.

    Attributes:
        vocabulary: Token ids must lie below this.
        context: No sample may be longer than this.
    """

    hooks: SamplingHooks
    judge: RewardFunctions
    ranks: Ranks
    stopwatch: Stopwatch
    vocabulary: int
    context: int | None
    _warned_unscored: bool = False

    def sample(self, prompts: list[Prompt], size: int, version: int) -> list[Group]:
        """Rewarded groups of `size` completions, one for each prompt, on every rank."""
        requests = [
            replace(prompt, seed=derive_seed(prompt.seed, member)) for prompt in prompts for member in range(size)
        ]
        mine = self.ranks.share(requests)
        # A rank with no share runs the hooks all the same, in case they hold collectives of the user's own.
        samples = self.ranks.gather(lambda: self._sample(mine or requests[:1], version)[: len(mine)])
        unscored = [sample for sample in samples if sample.reward is None]
        if unscored and self.judge.names and not self._warned_unscored:
            self._warned_unscored = True
            warnings.warn(
                f"Every reward function returned None for a completion of row {unscored[0].prompt.index}. Such "
                "completions get an advantage of 0. Make sure that some function applies to each row.",
                stacklevel=2,
            )
        return [Group(samples[start : start + size]) for start in range(0, len(samples), size)]

    def _sample(self, prompts: list[Prompt], version: int) -> list[Sample]:
        with seeded(prompts[0].seed, "hooks"):
            with self.stopwatch.phase("sampling"):
                samples = self.hooks.generate(prompts)
            self._check_samples(samples, len(prompts))
            with self.stopwatch.phase("rewarding"):
                rewards = torch.as_tensor(self.hooks.compute_rewards(samples)).detach().float().cpu()

        rewards = rewards.unsqueeze(-1) if rewards.dim() == 1 else rewards
        weights = self.judge.weights_for(rewards.size(-1))
        if rewards.shape != (len(samples), len(weights)) or rewards.isinf().any():
            raise ValueError(
                f"`compute_rewards` must return finite rewards or NaN, as [{len(samples)} samples, {len(weights)} "
                f"reward functions], but its result of shape {list(rewards.shape)} is not that."
            )
        for sample, raw, total in zip(samples, rewards.tolist(), total_rewards(rewards, weights).tolist(), strict=True):
            sample.rewards, sample.reward = tuple(raw), None if math.isnan(total) else total
            sample.policy_version = version
        return samples

    def _check_samples(self, samples: list[Sample], count: int) -> None:
        if not all(isinstance(sample, Sample) for sample in samples) or not len(set(samples)) == len(samples) == count:
            raise ValueError(f"`generate` must return a `Sample` of its own for each of its {count} prompts, in order.")
        for sample in samples:
            ids = sample.prompt.ids + sample.completion.ids
            if not 0 <= min(ids) <= max(ids) < self.vocabulary:
                raise ValueError(
                    f"A sample of row {sample.prompt.index} has token ids from {min(ids)} to {max(ids)}, but the model "
                    f"knows only 0 to {self.vocabulary - 1}. Use the model's own tokenizer, and no padding."
                )
            if self.context is not None and len(ids) > self.context:
                raise ValueError(
                    f"A sample of row {sample.prompt.index} has {len(ids)} tokens, more than the model's context of "
                    f"{self.context}. End the completion earlier."
                )


def finish_rollout(hooks: AdvantageHooks, ranks: Ranks, groups: list[Group], select: bool) -> Rollout:
    """Set the advantages and choose what to train on. The main rank's answer holds for all."""

    def run_hooks() -> Rollout:
        samples = [sample for group in groups for sample in group.samples]
        with seeded(samples[0].prompt.seed, "advantages"):
            _set_advantages(groups, hooks.compute_advantages(groups))
            kept = hooks.select_samples(groups) if select else samples
        if [sample for group in groups for sample in group.samples] != samples:
            raise ValueError("A hook changed `group.samples`. To drop samples, leave them out in `select_samples`.")
        if not all(isinstance(sample, Sample) for sample in kept) or not set(kept) <= set(samples):
            raise ValueError("`select_samples` must return some of the very samples in the groups, in one list.")
        return Rollout(groups, set(kept))

    return ranks.from_main(run_hooks)


def replace_flat_groups(groups: list[Group], sample_more: Callable[[int], list[Group]], rounds: int) -> list[Group]:
    """Dynamic sampling: draw further groups in place of those whose rewards are all equal."""
    groups = list(groups)
    for _ in range(rounds):
        if not (flat := [place for place, group in enumerate(groups) if is_flat(group)]):
            break
        for place, group in zip(flat, sample_more(len(flat)), strict=True):
            groups[place] = group
    return groups


def is_flat(group: Group) -> bool:
    return len({sample.reward for sample in group.samples} - {None}) < 2


def _set_advantages(groups: list[Group], advantages: Tensor | Sequence[Sequence[Tensor | float]]) -> None:
    shape = [length_hint(values) for values in advantages]
    if shape != [len(group.samples) for group in groups]:
        raise ValueError(
            f"`compute_advantages` must return an advantage for each of the {len(groups[0].samples)} samples in each "
            f"of the {len(groups)} groups, such as a tensor of that shape."
        )
    for group, values in zip(groups, advantages, strict=True):
        for sample, value in zip(group.samples, values, strict=True):
            sample.advantage = torch.as_tensor(value).detach().to("cpu", torch.float32, copy=True)
            tokens = len(sample.completion.ids)
            if sample.advantage.shape not in ((), (tokens,)) or not sample.advantage.isfinite().all():
                raise ValueError(
                    f"`compute_advantages` gave {value!r:.80} for a completion of row {sample.prompt.index}. Give one "
                    f"finite number, or one for each of its {tokens} tokens. `Group.rewards` is NaN where no reward "
                    "function applied."
                )
