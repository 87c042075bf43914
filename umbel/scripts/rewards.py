"""From the words after `--reward_funcs` to what a trainer takes."""

import ast
import functools
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from umbel import rewards
from umbel.rewards.answers import require_math_verify
from umbel.trainers.base.options import hint
from umbel.trainers.rollout.rewards import RewardSource

_BUILT_IN = {name: getattr(rewards, name) for name in rewards.__all__ if name.islower()}
_FUNCTION = re.compile(
    r"(?:(?P<file>.+?\.py):|(?P<module>\w+(?:\.\w+)*)[.:])?(?P<name>\w+)(?P<arguments>\(.*\))?", re.DOTALL
)
_TRAINERS_KEYWORDS = {"prompts", "completions", "completion_ids", "trainer_state", "log_metric", "log_extra"}


def load_reward(source: RewardSource) -> RewardSource:
    """Find `name`, `module.name` or `file.py:name`, and call it if `(arguments)` follow. A model is left as it is."""
    if not isinstance(source, str):
        return source
    found = _FUNCTION.fullmatch(source)
    if found and found["file"]:
        function = _from_file(Path(found["file"]), found["name"])
        return _called(function, found["arguments"], source) if found["arguments"] else function
    if found and found["module"] and found["name"] != "py" and not Path(source).is_dir():
        function = _from_module(found["module"], found["name"])
        return _called(function, found["arguments"], source) if found["arguments"] else function
    if found and found["name"] in _BUILT_IN:
        return _built_in(found["name"], found["arguments"], source)
    if Path(source).is_dir() or ("/" in source and ".py" not in source):
        return source
    raise ValueError(
        f"The reward {source!r} is not known.{hint(source, _BUILT_IN)} Give `file.py:function`, `module.function`, a "
        f"reward model's name or folder, or one of {', '.join(_BUILT_IN)}."
    )


def columns_read_by(sources: Iterable[RewardSource]) -> list[str]:
    """The columns that these functions cannot be called without."""
    functions = [each for each in sources if inspect.isfunction(each) or isinstance(each, functools.partial)]
    return [
        name
        for function in functions
        for name, parameter in inspect.signature(function).parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        and parameter.default is parameter.empty
        and name not in _TRAINERS_KEYWORDS
    ]


def _built_in(name: str, arguments: str | None, source: str) -> Callable[..., Any]:
    function = _BUILT_IN[name]
    if arguments or name.startswith("get_"):
        function = _called(function, arguments or "()", source)
    if "solution" in columns_read_by([function]):
        require_math_verify()  # fail now, and not after the first rollout
    return function


def _called(factory: Callable[..., Any], arguments: str, source: str) -> Callable[..., Any]:
    try:
        call: Any = ast.parse(f"factory{arguments}", mode="eval").body
        values = [ast.literal_eval(value) for value in call.args]
        keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        inspect.signature(factory).bind(*values, **keywords)
    except (AttributeError, SyntaxError, TypeError, ValueError) as error:
        raise ValueError(
            f"The arguments of the reward {source!r} do not fit: {error}. Write plain values for "
            f"({', '.join(inspect.signature(factory).parameters)}), in brackets after the name and all in quotes."
        ) from error
    return factory(*values, **keywords)


def _from_module(module: str, name: str) -> Callable[..., Any]:
    """A module may lie in the current folder, as it may for `python -m`."""
    sys.path.append(str(Path.cwd()))
    try:
        names = vars(importlib.import_module(module))
    except ImportError as error:
        raise ImportError(f"The reward '{module}.{name}' cannot be imported from {Path.cwd()}: {error}") from error
    return _chosen(names, name, module)


def _chosen(names: dict[str, Any], name: str, owner: object) -> Callable[..., Any]:
    functions = {key: value for key, value in names.items() if callable(value)}
    if name not in functions:
        raise ValueError(f"{owner} has no function {name!r}.{hint(name, functions) or ' Define it at the top level.'}")
    return functions[name]


def _from_file(path: Path, name: str) -> Callable[..., Any]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no reward file {path}. Give its path from {Path.cwd()}, or in full.")
    return _chosen(_run_file(path.resolve()), name, path)


@functools.cache
def _run_file(path: Path) -> dict[str, Any]:
    """Once, so that the functions of one file share its state. It can import the files beside it."""
    spec: Any = importlib.util.spec_from_file_location(f"umbel_rewards_{path.stem}", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f", line {lines[-1]}," if lines else ""
        raise ImportError(f"The reward file {path}{where} raised {type(error).__name__}: {error}") from error
    return vars(module)
