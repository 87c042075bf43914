"""Running all reward functions on a batch, and validating their results."""

import functools
import inspect
import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, SupportsFloat

import torch
from torch import Tensor

from umbel.report.text import visible
from umbel.rewards.calls import CallPolicy, RewardFunction, call
from umbel.rewards.faults import PartialFailure, RewardError, caused_by, message_of
from umbel.rewards.judge_client import JudgeUnavailableError
from umbel.rewards.judges import Judge
from umbel.utils.calls import Outcome, is_async, thread_pool
from umbel.utils.copies import own_copy

logger = logging.getLogger(__name__)

_LARGEST_REWARD = torch.finfo(torch.float32).max
_ASYNC_CALLS_AT_ONCE = 64
_CALLS_TO_FIND_A_ROW = 5  # each call of a judge may cost money
_REPORT_SECONDS = 60.0


class Rewards(NamedTuple):
    """The results of all reward functions on a batch.

    Attributes:
        values: The rewards, of shape `[completions, functions]` in float64, with NaN where a function did not apply.
        errors: For each function, the error of each completion whose call still failed after its retries.
        retries: The number of retries for each function.
    """

    values: Tensor
    errors: list[dict[int, BaseException]]
    retries: list[int]


@dataclass
class RewardBatch:
    """The arguments with which the reward functions are called.

    Attributes:
        columns: Keyword arguments with one value per completion. Each call gets its own copies.
        shared: A function that returns the other keyword arguments, given the indices of the completions in a call.
        rows: The dataset row of each completion, for error messages.
    """

    columns: Mapping[str, list[Any]]
    shared: Callable[[Sequence[int]], Mapping[str, Any]]
    rows: Sequence[int]

    def keywords(self, function: RewardFunction, positions: Sequence[int]) -> dict[str, Any]:
        parameters = inspect.signature(function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        names = [name for name in self.columns if takes_all or name in parameters]
        shared = {name: value for name, value in self.shared(positions).items() if takes_all or name in parameters}
        return {name: [own_copy(self.columns[name][position]) for position in positions] for name in names} | shared


class RewardRunner:
    """A runner of reward functions. Async functions run concurrently with each other and with the sync ones.

    Attributes:
        names: A distinct name for each function, for metrics and error messages.
    """

    def __init__(self, functions: Sequence[RewardFunction]) -> None:
        self.functions = tuple(functions)
        self.names: list[str] = []
        for name in map(function_name, functions):
            numbered = (f"{name}_{number}" for number in range(2, len(functions) + 1))
            self.names.append(next(each for each in (name, *numbered) if each not in self.names))
        # The concurrency limit spans batches, because an evaluation may call a function while a rollout is calling it.
        self._semaphores: dict[tuple[str, int], threading.Semaphore] = {}

    def run(self, batch: RewardBatch, policy: CallPolicy, skipped: Collection[int] = ()) -> Rewards:
        """Run the functions on a batch. Functions whose indices are in `skipped` are not called, and give NaN."""
        count, has_failed = len(batch.rows), threading.Event()
        size = policy.batch_size or max(count, 1)
        parts = [range(start, min(start + size, count)) for start in range(0, count, size)]
        jobs = [_Job(*each, batch, policy, has_failed) for each in zip(self.functions, self.names, strict=True)]
        due = [job for number, job in enumerate(jobs) if number not in skipped]
        with _reporting_waits(due), ExitStack() as pools:
            threads = [(job, min(job.concurrency, len(parts))) for job in due if parts and job.is_in_background]
            started = [
                pools.enter_context(thread_pool(n)).map_async(functools.partial(self._run, job), parts, 1)
                for job, n in threads
            ]
            for job, part in ((job, part) for job in due if not job.is_in_background for part in parts):
                self._run(job, part)
            for calls in started:
                calls.get()

        values = torch.full((count, len(jobs)), math.nan, dtype=torch.float64)
        errors: list[dict[int, BaseException]] = [{} for _ in jobs]
        for number, job in enumerate(jobs):
            for part, outcome in job.outcomes.items():
                if outcome.error is None:
                    rewards = _as_rewards(outcome.result, job.name, [batch.rows[position] for position in part])
                    values[part, number] = values.new_tensor(rewards)
                else:
                    job.report(part, outcome.error)
                    errors[number] |= dict.fromkeys(part, outcome.error)
        return Rewards(values, errors, [sum(job.retries) for job in jobs])

    def _run(self, job: "_Job", part: range) -> None:
        with self._semaphores.setdefault((job.name, job.concurrency), threading.Semaphore(job.concurrency)):
            job.run(part)


@dataclass
class _Job:
    """The calls of one reward function on one batch."""

    function: RewardFunction
    name: str
    batch: RewardBatch
    policy: CallPolicy
    has_failed: threading.Event
    outcomes: dict[range, Outcome] = field(default_factory=dict)
    running: set[range] = field(default_factory=set)
    retries: list[int] = field(default_factory=list)

    @property
    def concurrency(self) -> int:
        return calls_at_once(self.function, self.policy)

    @property
    def is_in_background(self) -> bool:
        return runs_in_background(self.function, self.policy)

    def run(self, part: range) -> None:
        if self.has_failed.is_set():  # the run is ending, so further calls would be wasted
            return
        self.running.add(part)
        outcome = call(self.function, lambda: self.batch.keywords(self.function, part), self.policy)
        self.running.discard(part)
        self.retries.append(outcome.retries)
        if isinstance(outcome.error, PartialFailure):
            for position, each in zip(part, outcome.error.results, strict=True):
                own = Outcome(error=each) if isinstance(each, Exception) else Outcome([each])
                self.outcomes[range(position, position + 1)] = own
        elif outcome.error is not None and isinstance(self.function, Judge):
            # A judge names the completions that are at fault, so none is blamed for an error such as `reward_timeout`.
            self.outcomes[part] = Outcome(error=JudgeUnavailableError(message_of(outcome.error)))
        elif outcome.error is not None and len(part) > 1 and self.policy.isolates(outcome.error):
            for position in part:  # one completion's failure must not cost the others their rewards
                self.run(range(position, position + 1))
        else:
            self.outcomes[part] = outcome
        if outcome.error is not None and self.policy.on_failure == "raise":
            self.has_failed.set()

    def report(self, part: range, error: BaseException) -> None:
        what = f"The reward function {self.name!r} raised {type(error).__name__}"
        if self.policy.on_failure == "raise":
            failure = RewardError(f"{what} on {self._failing_rows(part, error)}: {message_of(error)}")
            failure.add_note(
                "To tolerate a temporary failure, set `reward_retries` or `reward_failure='skip'`. If a completion can "
                "cause the failure, set `reward_failure='penalize'`."
            )
            raise caused_by(error, failure)
        if part == next(each for each, outcome in self.outcomes.items() if outcome.error is not None):
            result = (
                "that completion is penalized" if self.policy.penalizes(error) else "those completions are left out"
            )
            logger.warning("%s", visible(f"{what}, so {result}: {message_of(error):.200}"))

    def _failing_rows(self, part: range, error: BaseException) -> str:
        """Bisect the rows to find those that cause the error, unless it is an `OSError`, which no row causes."""
        rows, all_rows = self.batch.rows, list(dict.fromkeys(self.batch.rows[position] for position in part))

        def fails(suspects: list[int]) -> bool:
            keywords = self.batch.keywords(self.function, [position for position in part if rows[position] in suspects])
            quiet = {name: (lambda *_, **__: None) if callable(value) else value for name, value in keywords.items()}
            return type(call(self.function, lambda: quiet, replace(self.policy, retries=0)).error) is type(error)

        suspects, is_confirmed = all_rows, True
        for _ in range(0 if isinstance(error, OSError) else _CALLS_TO_FIND_A_ROW - 1):
            if half := len(suspects) // 2:
                is_confirmed = fails(suspects[:half])
                suspects = suspects[:half] if is_confirmed else suspects[half:]
        suspects = suspects if is_confirmed or fails(suspects) else all_rows
        return f"row {suspects[0]}" if len(suspects) == 1 else f"the batch of rows {sorted(suspects)}"


@contextmanager
def _reporting_waits(jobs: list[_Job]) -> Iterator[None]:
    began, is_over = time.monotonic(), threading.Event()

    def report() -> None:
        while not is_over.wait(_REPORT_SECONDS):
            names, seconds = [job.name for job in jobs if job.running], time.monotonic() - began
            logger.warning(
                "Still waiting for the rewards %s after %.0f s. `reward_timeout` sets a limit.", names, seconds
            )

    threading.Thread(target=report, name="umbel-reward-waits", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()


def is_thread_safe(function: RewardFunction) -> bool:
    return getattr(function, "is_thread_safe", True)


def calls_at_once(function: RewardFunction, policy: CallPolicy) -> int:
    if not is_thread_safe(function):
        return 1
    if policy.workers and function in policy.workers:
        return policy.concurrency or policy.workers.size
    return policy.concurrency or (_ASYNC_CALLS_AT_ONCE if is_async(function) else 1)


def runs_in_background(function: RewardFunction, policy: CallPolicy) -> bool:
    return is_async(function) or calls_at_once(function, policy) > 1


def function_name(function: RewardFunction) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _as_rewards(result: Any, name: str, rows: Sequence[int]) -> list[float]:
    values = result.tolist() if hasattr(result, "tolist") else result
    if not isinstance(values, list | tuple) or len(values) != len(rows):
        found = f"{len(values)} values" if isinstance(values, list | tuple) else f"{values!r:.80}"
        raise RewardError(
            f"The reward function {name!r} returned {found} for the {len(rows)} completions of rows "
            f"{sorted(set(rows))}. Return a list with one number, or None, for each completion."
        )
    for value, row in zip(values, rows, strict=True):
        if value is not None and not _is_reward(value):
            # A huge integer may be too long to print.
            shown = "a huge integer" if isinstance(value, int) else f"{value!r:.80}"
            raise RewardError(
                f"The reward function {name!r} returned {shown} for row {row}. Return a finite number, or None where "
                "the function does not apply."
            )
    return [math.nan if value is None else float(value) for value in values]


def _is_reward(value: Any) -> bool:
    if isinstance(value, str) or not isinstance(value, SupportsFloat) or math.prod(getattr(value, "shape", ())) != 1:
        return False
    try:
        return not abs(float(value)) > _LARGEST_REWARD  # NaN passes
    except (OverflowError, TypeError, ValueError):
        return False
