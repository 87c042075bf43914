"""Calling reward functions, plain and async, and checking what they return."""

import asyncio
import functools
import inspect
import math
import os
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, SupportsFloat, TypeAlias

import torch
from torch import Tensor

RewardFunction: TypeAlias = Callable[..., Any]


class RewardError(RuntimeError):
    """A reward function raised, or returned something that is not a reward."""


class RewardRunner:
    """Runs every function on a batch. Async ones run together, and while the plain ones do.

    Attributes:
        names: A distinct name for each function, for metrics and errors.
    """

    def __init__(self, functions: Sequence[RewardFunction]) -> None:
        self._functions = list(functions)
        names = [_name(function) for function in functions]
        seen: Counter[str] = Counter()
        self.names = []
        for name in names:
            seen[name] += 1
            self.names.append(name if seen[name] == 1 else f"{name}_{seen[name]}")

    def __call__(self, columns: Mapping[str, list[Any]], shared: Mapping[str, Any], rows: Sequence[int]) -> Tensor:
        """Return `[completions, functions]` in fp32, with NaN where a function did not apply.

        Args:
            columns: Keywords with one value for each completion.
            shared: Keywords that are passed as they are.
            rows: Each completion's data set row, for errors.
        """
        keywords = {**columns, **shared}
        order = sorted(range(len(self.names)), key=lambda number: not _is_async(self._functions[number]))
        calls = {number: _start(self._functions[number], keywords) for number in order}
        rewards = torch.empty(len(rows), len(self.names))
        for number, (name, function) in enumerate(zip(self.names, self._functions, strict=True)):
            if error := calls[number].exception():
                where = _find_failing_row(function, columns, shared, rows, type(error))
                raise RewardError(
                    f"The reward function {name!r} raised {type(error).__name__} on {where}: {error}"
                ) from error
            rewards[:, number] = torch.tensor(_as_rewards(calls[number].result(), name, rows))
        return rewards


def _name(function: RewardFunction) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _is_async(function: RewardFunction) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def _start(function: RewardFunction, keywords: Mapping[str, Any]) -> Future[Any]:
    parameters = inspect.signature(function).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        keywords = {name: value for name, value in keywords.items() if name in parameters}
    future: Future[Any] = Future()
    try:
        result = function(**keywords)
    except Exception as error:
        future.set_exception(error)
        return future
    if inspect.isawaitable(result):
        return asyncio.run_coroutine_threadsafe(_wait(result), _event_loop(os.getpid()))
    future.set_result(result)
    return future


async def _wait(result: Awaitable[Any]) -> Any:
    return await result


@functools.cache
def _event_loop(_process: int) -> asyncio.AbstractEventLoop:
    """One lasting loop in its own thread: async clients bind to a loop, and a notebook's thread already runs one."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="umbel-rewards", daemon=True).start()
    return loop


def _find_failing_row(
    function: RewardFunction,
    columns: Mapping[str, list[Any]],
    shared: Mapping[str, Any],
    rows: Sequence[int],
    kind: type[BaseException],
) -> str:
    """Try the completions one at a time. The run is ending, so the extra calls are worth a precise message."""
    quiet = {name: (lambda *_, **__: None) if callable(value) else value for name, value in shared.items()}
    for place, row in enumerate(rows):
        alone = {name: values[place : place + 1] for name, values in columns.items()}
        if type(_start(function, alone | quiet).exception()) is kind:
            return f"row {row}"
    return f"the batch of rows {sorted(set(rows))}"


def _as_rewards(result: Any, name: str, rows: Sequence[int]) -> list[float]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(rows):
        found = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.80}"
        raise RewardError(
            f"The reward function {name!r} returned {found} for the {len(rows)} completions of rows "
            f"{sorted(set(rows))}. Return a list with one number, or None, for each completion."
        )
    rewards = []
    for value, row in zip(values, rows, strict=True):
        is_number = isinstance(value, SupportsFloat) and math.prod(getattr(value, "shape", ())) == 1
        if value is not None and (isinstance(value, str) or not is_number or abs(float(value)) > _LARGEST_REWARD):
            raise RewardError(
                f"The reward function {name!r} returned {value!r:.80} for row {row}. Return a finite number, or None "
                "where the function does not apply."
            )
        rewards.append(math.nan if value is None else float(value))
    return rewards


_LARGEST_REWARD = torch.finfo(torch.float32).max
