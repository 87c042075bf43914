"""Dataset names of the form `reasoning_gym:task(options)`, which generate their rows and bring their own reward."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from umbel.data import Row
from umbel.environments.reasoning_gym import ReasoningGym, reasoning_gym_reward
from umbel.scripts.user_code import Reference

_PREFIXES = ("reasoning_gym:", "reasoning-gym:")


def is_task(name: str | None) -> bool:
    return name is not None and name.startswith(_PREFIXES)


def task_rows(name: str, split: str) -> list[Row]:
    text = name.partition(":")[2]
    reference = Reference.parse(text, "task")
    is_plain = reference.name and not (reference.file or reference.module)
    return reference.bound(partial(ReasoningGym, reference.name if is_plain else text))().rows(split)


def task_rewards(names: Iterable[str | None]) -> list[Callable[..., Any]]:
    """Return the reward that the datasets with these names bring, if any of them is a task."""
    return [reasoning_gym_reward] if any(map(is_task, names)) else []
