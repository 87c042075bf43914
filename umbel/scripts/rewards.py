"""Converting the values of `--reward_funcs` to reward functions for a trainer."""

import functools
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from umbel import rewards
from umbel.config.options import hint
from umbel.rewards.answers import require_math_verify
from umbel.rewards.judges import Judge, RubricJudge
from umbel.rollouts.rewards import RewardSource
from umbel.scripts.user_code import Reference

_BUILT_IN = {name: getattr(rewards, name) for name in rewards.__all__ if name != "RewardError"}
_TRAINERS_KEYWORDS = {
    *("prompts", "completions", "completion_ids", "environments", "transcripts"),
    *("trainer_state", "log_metric", "log_extra"),
}


def load_reward(source: RewardSource) -> RewardSource:
    """Resolve `name`, `module.name` or `file.py:name`, and call it if `(arguments)` follow.

    A reward model's name is returned unchanged.
    """
    if not isinstance(source, str):
        return source
    reference = Reference.parse(source, "reward")
    if reference.is_code:
        if not callable(function := reference.load()):
            raise TypeError(f"The reward {source!r} is {function!r:.80}. Name a function.")
        return function
    if reference.name in _BUILT_IN:
        return _built_in(reference)
    if Path(source).is_dir() or ("/" in source and ".py" not in source and "(" not in source):
        return source
    raise ValueError(
        f"The reward {source!r} is not known.{hint(source, _BUILT_IN)} Give `file.py:function`, `module.function`, a "
        f"reward model's name or folder, or one of {', '.join(_BUILT_IN)}."
    )


def columns_read_by(sources: Sequence[RewardSource]) -> list[str]:
    """Return the dataset columns that these reward functions require as arguments."""
    functions = [each for each in sources if inspect.isfunction(each) or isinstance(each, functools.partial)]
    rubrics = [each.criteria_column for each in sources if isinstance(each, RubricJudge) and each.criteria_column]
    return rubrics + [
        name
        for function in functions
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and parameter.default is parameter.empty
        and name not in _TRAINERS_KEYWORDS
    ]


def _built_in(reference: Reference) -> Callable[..., Any]:
    function = _BUILT_IN[reference.name]
    if reference.arguments or reference.name.startswith("get_") or inspect.isclass(function):
        function = reference.bound(function)()
    if "solution" in columns_read_by([function]):
        require_math_verify()  # fail now, and not after the first rollout
    if isinstance(function, Judge):
        function.check()  # fail before the model is loaded
    return function
