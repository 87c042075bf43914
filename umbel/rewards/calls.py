"""One call of a reward function, plain or async: its time limit and its retries."""

import functools
import inspect
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, TypeAlias

from umbel.utils.calls import Outcome, caught, in_a_thread, on_users_loop
from umbel.utils.timing import Timed

RewardFunction: TypeAlias = Callable[..., Any]


@dataclass(frozen=True)
class CallPolicy:
    """The config's options that begin with `reward_` describe these."""

    timeout: float | None = None
    retries: int = 0
    retry_delay: float = 1.0
    batch_size: int | None = None
    concurrency: int | None = None
    skips_failures: bool = False


def call(function: RewardFunction, make_keywords: Callable[[], Mapping[str, Any]], policy: CallPolicy) -> Outcome:
    """Each try gets keywords of its own."""
    for retries in range(policy.retries + 1):
        time.sleep(policy.retry_delay * 2 ** (retries - 1) if retries else 0)
        outcome = _try(functools.partial(function, **make_keywords()), policy.timeout)
        if outcome.error is None:
            break
    return outcome._replace(retries=retries)


def _try(work: Callable[[], Any], timeout: float | None) -> Outcome:
    outcome = caught(work) if timeout is None else _within(in_a_thread(work), timeout)
    if inspect.isawaitable(outcome.result):
        return _within(on_users_loop(Timed(outcome.result)), timeout)
    return outcome


def _within(future: Future[Outcome], timeout: float | None) -> Outcome:
    if wait([future], timeout).done:
        return future.result()
    future.cancel()
    return Outcome(error=TimeoutError(f"It gave no result within `reward_timeout` = {timeout:g} s."))
