"""Calling a sync or async reward function with a timeout and retries."""

import functools
import inspect
import time
from collections.abc import Callable, Mapping
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from umbel.rewards.faults import EnvironmentCrashError, WorkerError, is_infrastructure
from umbel.rewards.workers import LIVE_KEYWORDS, Workers
from umbel.utils.calls import SECONDS_TO_UNWIND, Interruptible, Outcome, caught, in_a_thread, on_users_loop
from umbel.utils.timing import Timed

RewardFunction: TypeAlias = Callable[..., Any]
OnFailure: TypeAlias = Literal["raise", "skip", "penalize"]

POLLS_PER_TIMEOUT = 20


@dataclass(frozen=True)
class CallPolicy:
    """The settings for calling reward functions. They mirror the config's `reward_*` options.

    Attributes:
        workers: The worker processes, for the functions that were added to them.
    """

    timeout: float | None = None
    retries: int = 0
    retry_delay: float = 1.0
    batch_size: int | None = None
    concurrency: int | None = None
    on_failure: OnFailure = "raise"
    workers: Workers | None = None

    def penalizes(self, error: BaseException) -> bool:
        """Return whether a call that failed with this error counts against its completion."""
        return self.on_failure == "penalize" and not is_infrastructure(error)

    def isolates(self, error: BaseException) -> bool:
        """Return whether a call that failed with this error is repeated for each of its completions separately."""
        return self.penalizes(error) or (self.on_failure == "skip" and isinstance(error, WorkerError | MemoryError))


def call(function: RewardFunction, make_keywords: Callable[[], Mapping[str, Any]], policy: CallPolicy) -> Outcome:
    """Call a reward function, and retry with exponential backoff if it fails.

    Each attempt gets fresh keyword arguments.
    """
    for retries in range(policy.retries + 1):
        time.sleep(policy.retry_delay * 2 ** (retries - 1) if retries else 0)
        if policy.workers and function in policy.workers:
            message = _timeout_message(policy.timeout or 0)
            outcome = policy.workers.call(function, make_keywords(), policy.timeout, message, LIVE_KEYWORDS)
        else:
            outcome = _try(functools.partial(function, **make_keywords()), policy.timeout)
        if outcome.error is None:
            break
    return outcome._replace(retries=retries)


def timeout_error(timed: Timed, message: str) -> Exception:
    """Return the error for an async call that timed out.

    The call is not blamed if another one blocked the event loop.
    """
    if timed.is_held_up:
        return EnvironmentCrashError("Another async function blocked the event loop. Make that one a plain `def`.")
    return TimeoutError(message)


def _try(work: Callable[[], Any], timeout: float | None) -> Outcome:
    outcome = caught(work) if timeout is None else _run_within(Interruptible(work), timeout)
    return _await_within(Timed(outcome.result), timeout) if inspect.isawaitable(outcome.result) else outcome


def _run_within(work: Interruptible, timeout: float) -> Outcome:
    if wait([future := in_a_thread(work)], timeout).done:
        return future.result()
    work.interrupt()
    wait([future], SECONDS_TO_UNWIND)
    return Outcome(error=TimeoutError(_timeout_message(timeout)))


def _await_within(timed: Timed, timeout: float | None) -> Outcome:
    began, future = timed.clock(), on_users_loop(timed)
    while timeout is not None and not wait([future], timeout / POLLS_PER_TIMEOUT).done:
        if timed.is_stuck(timeout) or timed.clock() - began >= timeout:
            error = timeout_error(timed, _timeout_message(timeout))
            future.cancel()
            return Outcome(error=error)
    return future.result()


def _timeout_message(timeout: float) -> str:
    return f"It gave no result within `reward_timeout` = {timeout:g} s."
