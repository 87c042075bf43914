"""The record of which fast paths are enabled, and why the others are disabled."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from umbel.modeling.probe import UnsupportedModelError, start_up_check

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class FastPath:
    """The status of one fast path. It is truthy if the path is enabled, and otherwise `reason` says why it is not."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        return "on" if self else f"off, because {self.reason}"


def refuse_eager() -> None:
    raise UnsupportedModelError("Dynamo ran a layer eagerly in the start-up check")


class Obstacle(str):
    """A reason to skip a fast path that does not follow from the user's settings, and is therefore logged."""


class FastPaths(dict[str, FastPath]):
    """The status of each fast path, keyed by its name. It prints as a table."""

    def check(self, name: str, run: Callable[[], T], otherwise: str, unless: str | None = None) -> T | None:
        """Run a start-up check and return its result. If it fails, disable the path and return None.

        Args:
            otherwise: A description of the fallback, which begins the one-line warning that a failure logs.
            unless: A reason to disable the path without running the check. It is logged only if it is an `Obstacle`.
        """
        self[name] = FastPath(unless)
        if isinstance(unless, Obstacle):
            self.turn_off(name, otherwise, unless)
        if unless:
            return None
        try:
            with start_up_check():
                return run()
        except UnsupportedModelError as reason:
            self.turn_off(name, otherwise, str(reason))
            return None

    def turn_off(self, name: str, otherwise: str, reason: str) -> None:
        self[name] = FastPath(reason)
        logger.warning("%s, because %s.", otherwise, reason)

    def ran_eagerly(self, name: str, model_name: str) -> None:
        """Disable a compiled path that passed its start-up check, because Dynamo has since run a layer eagerly."""
        if self[name]:
            reason = "Dynamo ran a layer eagerly. Set `TORCH_LOGS=recompiles,graph_breaks` to see why"
            self.turn_off(name, f"`{name}` is now off for {model_name}", reason)

    def needing(self, name: str) -> str | None:
        """Return the reason to skip a path that depends on the path `name`, or None if `name` is enabled."""
        return None if self[name] else f"it needs `{name}`"

    def of(self, role: str) -> "FastPaths":
        """Return a copy with each name prefixed by `role`, such as "reference"."""
        return FastPaths({f"{role}/{name}": path for name, path in self.items()})

    def __str__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{name:<{width}}  {path}" for name, path in self.items())
