"""The rule that attributes a failure to the policy or the infrastructure, and decides the sample's reward.

A reward reflects only what the policy did. Tools, environments, MCP servers, harnesses and reward functions all follow
this rule:

- A failure is an infrastructure failure if it happens before the policy's first reply, or if `is_infrastructure`
  recognizes its error. The sample gets no reward, and is left out of its group's baseline.
- Any other failure is the policy's. If the episode can continue, the policy reads the error as a tool result. Otherwise
  the sample's reward is `penalty`.
- If every sample fails for long enough, `FailureStreak` stops the run.
"""

import errno
import math
import socket
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

from umbel.report.text import visible
from umbel.utils.secrets import mask_secrets

E = TypeVar("E", bound=BaseException)

_FAILURES_TO_STOP = 64
_RESOURCE_ERRORS = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC, errno.EDQUOT, errno.EADDRNOTAVAIL}
_NETWORK_ERRORS = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.ETIMEDOUT}
# HTTP statuses for an expired key, an exhausted quota, proxy authentication and an overloaded server. Statuses from 500
# up count too.
_OUTAGE_STATUSES = {401, 402, 407, 408, 429}
# These are matched by name, because Umbel does not depend on the libraries that define them.
_CLIENT_ERRORS = {
    *("NetworkError", "TimeoutException", "RemoteProtocolError", "ProxyError"),  # httpx
    *("ConnectionError", "ChunkedEncodingError", "ReadTimeoutError"),  # requests and urllib3
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    "APIConnectionError",  # the clients of OpenAI, Anthropic and LiteLLM
}
_THREAD_ERRORS = (
    "only works in main thread",
    "can only be used in that same thread",
    "no current event loop in thread",
)


class EnvironmentCrashError(Exception):
    """An error that a tool, an environment or a harness raises when a failure is not the policy's fault.

    The episode ends without a reward, and is excluded from the loss.
    """


class RewardError(RuntimeError):
    """The error raised when a reward function fails, or returns something that is not a valid reward."""

    def __init__(self, message: str = "") -> None:
        super().__init__(visible(message))  # it may quote what the model wrote


class VerdictError(Exception):
    """The error for a text that a judge rejects, or on which it gives no valid verdict. It is the policy's failure."""


class PartialFailure(RewardError):
    """An error that holds the outcome of each completion, so that the successful ones keep their rewards.

    Attributes:
        results: The reward or the error of each completion.
    """

    def __init__(self, results: Sequence[float | Exception | None]) -> None:
        errors = [each for each in results if isinstance(each, Exception)]
        super().__init__(f"{len(errors)} of {len(results)} completions got no reward. {message_of(errors[0])}")
        self.results = results


class WorkerError(Exception):
    """The error for a call whose worker process exited or was killed."""


class WorkerTimeoutError(WorkerError, TimeoutError):
    """The error for a call whose worker process was killed at the time limit."""


class WorkerTraceback(Exception):
    """The cause of an exception from a worker process, with its traceback and the result of `is_infrastructure`."""

    def __init__(self, text: str, is_infrastructure: bool = False) -> None:
        super().__init__(text)
        self.is_infrastructure = is_infrastructure


def is_infrastructure(error: BaseException) -> bool:
    """Return whether the error, or one that led to it, reports a failure of a service or of this machine."""
    if isinstance(error, VerdictError):  # Its message may quote the policy, which could imitate an outage.
        return False
    errors = list(_chain(error))
    if any(isinstance(each, EnvironmentCrashError) for each in errors):
        return True
    if verdicts := [each.is_infrastructure for each in errors if isinstance(each, WorkerTraceback)]:
        return any(verdicts)
    # Clients report a host name that the policy made up as a failed connection.
    if any(isinstance(each, socket.gaierror) and each.errno == socket.EAI_NONAME for each in errors):
        return False
    return any(map(_is_outage, errors)) or needs_main_thread(error)


def is_timeout(error: BaseException) -> bool:
    """Return whether the error, or one that led to it, is a timeout."""
    return any(isinstance(each, TimeoutError) for each in _chain(error))


def needs_main_thread(error: BaseException) -> bool:
    """Return whether the code failed only because it was called in a background thread."""
    return any(words in message_of(error) for words in _THREAD_ERRORS)


def penalty(others: Iterable[float | None], weight: float = 1.0) -> float:
    """Return the reward for a policy failure: the minimum of 0 and the other rewards in the group.

    With a negative `weight`, a higher reward is worse, so the maximum is returned instead.
    """
    rewards = [0.0, *(each for each in others if each is not None and not math.isnan(each))]
    return max(rewards) if weight < 0 else min(rewards)


@dataclass
class FailureStreak:
    """A counter of consecutive batches in which every sample failed, from which a run learns nothing.

    Attributes:
        patience: The number of such batches after which the run stops.
        samples: The number of samples in the current streak.
    """

    patience: int
    samples: int = 0
    _batches: int = 0
    _has_worked: bool = False

    def must_stop(self, failed: int, total: int) -> bool:
        """Record a batch, and return whether the run must stop.

        Once any sample has succeeded, a streak must also reach 64 samples.
        """
        if failed < total:
            self.samples, self._batches, self._has_worked = 0, 0, True
        elif total:
            self.samples, self._batches = self.samples + failed, self._batches + 1
        is_long = not self._has_worked or self.samples >= _FAILURES_TO_STOP
        return total > 0 and self._batches >= self.patience and is_long


def message_of(error: BaseException) -> str:
    """Return the error's message with secrets masked, or the name of its type if its `__str__` raises."""
    try:
        return str(mask_secrets(str(error)))
    except Exception:
        return type(error).__name__


def is_printable(error: BaseException) -> bool:
    """Return whether the error's traceback is free of secrets and terminal control characters."""
    text = "".join(traceback.format_exception(error))
    return visible(mask_secrets(text)) == text


def caused_by(cause: BaseException | None, error: E) -> E:
    """Chain `error` to `cause`. Python prints a cause verbatim, so one that is not printable becomes a note instead."""
    if cause is None or is_printable(cause):
        error.__cause__ = cause
    else:
        error.__cause__ = None
        error.add_note(visible(mask_secrets("".join(["It was caused by:\n", *traceback.format_exception(cause)]))))
    return error


def _chain(error: BaseException) -> Iterator[BaseException]:
    pending, seen = [error], set[int]()
    while pending:
        if id(each := pending.pop()) not in seen:
            seen.add(id(each))
            yield each
            earlier = each.__cause__ if each.__suppress_context__ else each.__context__
            pending += [] if earlier is None else [earlier]
            pending += each.exceptions if isinstance(each, BaseExceptionGroup) else ()


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, BrokenPipeError):  # a program that the policy wrote may close its input
        return False
    if isinstance(error, OSError) and error.errno in _RESOURCE_ERRORS | _NETWORK_ERRORS:
        return True
    # Worker processes use this module, and would start far more slowly if it imported torch.
    out_of_memory = getattr(sys.modules.get("torch"), "OutOfMemoryError", ())
    if isinstance(error, (ConnectionError, socket.gaierror, out_of_memory)):
        return True
    if isinstance(error, TimeoutError):  # a socket timeout has no errno, so only its traceback identifies it
        modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
        if modules and modules[-1] in ("socket", "ssl", "http.client"):
            return True
    if _CLIENT_ERRORS & {kind.__name__ for kind in type(error).__mro__}:
        return True
    holders = (error, getattr(error, "response", None))
    statuses = (getattr(holder, name, None) for holder in holders for name in ("status_code", "status"))
    is_refused = any(isinstance(each, int) and (each in _OUTAGE_STATUSES or 500 <= each < 600) for each in statuses)
    return is_refused or "can't start new thread" in message_of(error)
