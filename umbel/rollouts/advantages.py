"""Running `compute_advantages` and `select_samples` on rewarded groups, and checking their results."""

from collections.abc import Sequence
from operator import length_hint
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from umbel.rollouts.groups import Rollout, SampleInfo, whole_groups
from umbel.types import Group, Sample
from umbel.utils.distributed import Ranks
from umbel.utils.seeds import seeded

Advantages: TypeAlias = Tensor | Sequence[Sequence[Tensor | float] | Tensor]


class AdvantageHooks(Protocol):
    def compute_advantages(self, groups: list[Group]) -> Advantages: ...
    def select_samples(self, groups: list[Group]) -> list[Any]: ...


def rollout_from_infos(hooks: AdvantageHooks, groups: list[list[SampleInfo]]) -> Rollout:
    """Run hooks that read only rewards and advantages.

    They get `SampleInfo`s in place of samples, so no tokens are sent between ranks.
    """
    stand_ins = [Group(group) for group in groups if group]  # type: ignore[arg-type]
    for group, advantages in zip(filter(None, groups), hooks.compute_advantages(stand_ins), strict=True):
        for info, advantage in zip(group, torch.as_tensor(advantages).float().tolist(), strict=True):
            info.advantage, info.has_token_advantages = advantage, False
            if info.sample is not None:
                info.sample.advantage = torch.tensor(advantage)
    return Rollout(groups, [[info] for info in hooks.select_samples(stand_ins)])


def rollout_from_samples(hooks: AdvantageHooks, groups: list[list[SampleInfo]], ranks: Ranks) -> Rollout:
    """Run the hooks on whole samples, which are first sent to every rank. All ranks use the main rank's results."""
    whole = whole_groups(ranks, groups)
    samples = [sample for group in whole for sample in group.samples]

    def run_hooks() -> dict[str, Any]:
        with seeded(samples[0].prompt.seed, "advantages"):
            _set_advantages(whole, hooks.compute_advantages(whole))
            selected = hooks.select_samples(whole)
        if [sample for group in whole for sample in group.samples] != samples:
            raise ValueError("A hook changed `group.samples`. To drop samples, leave them out in `select_samples`.")
        members = [[info.member for info in group] for group in groups]
        return {"samples": samples, "members": members, "units": _numbered_units(selected, samples)}

    return Rollout.from_state(ranks.from_main(run_hooks), ranks, [info.owner for group in groups for info in group])


def _numbered_units(selected: list[Any], samples: list[Sample]) -> list[tuple[int, ...]]:
    numbers = {sample: number for number, sample in enumerate(samples)}
    units = [each if isinstance(each, list | tuple) else [each] for each in selected]
    if not all(isinstance(sample, Sample) and sample in numbers for unit in units for sample in unit):
        raise ValueError(
            "`select_samples` must return a list of the groups' own `Sample` objects, and not copies. An entry may be "
            "a list of samples that must stay together."
        )
    distinct = list(dict.fromkeys(tuple(numbers[sample] for sample in unit) for unit in units if unit))
    if sum(map(len, distinct)) > len({number for unit in distinct for number in unit}):
        raise ValueError(
            "`select_samples` put a sample into a unit twice, or into two units. Return its whole group as one unit, "
            "and form the pairs in `token_loss`."
        )
    return distinct


def _set_advantages(groups: list[Group], advantages: Advantages) -> None:
    sizes = [len(group.samples) for group in groups]
    if [length_hint(values) for values in advantages] != sizes:
        count = f"{min(sizes)} to {max(sizes)}" if min(sizes) < max(sizes) else sizes[0]
        raise ValueError(
            f"`compute_advantages` must return an advantage for each of the {count} samples in each of the "
            f"{len(groups)} groups, such as a list of tensors of those sizes."
        )
    for group, values in zip(groups, advantages, strict=True):
        for sample, value in zip(group.samples, values, strict=True):
            sample.advantage = torch.as_tensor(value).detach().to("cpu", torch.float32, copy=True)
            tokens = sample.completion.length
            if sample.advantage.shape not in ((), (tokens,)) or not sample.advantage.isfinite().all():
                raise ValueError(
                    f"`compute_advantages` gave {value!r:.80} for a completion of row {sample.prompt.index}. Give one "
                    f"finite number, or one for each of its {tokens} tokens. `Group.rewards` is NaN where no reward "
                    "function applied."
                )
