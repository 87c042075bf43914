"""The record of which fast paths are on, and why the others are not."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from umbel.modeling.probe import UnsupportedModelError, trial

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class FastPath:
    """True if the path is on. Otherwise `reason` says why not."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        return "on" if self else f"off, because {self.reason}"


def refuse_eager() -> None:
    raise UnsupportedModelError("Dynamo ran a layer eagerly in a trial run")


class Obstacle(str):
    """A reason not to try a path that the user did not choose, and so must hear of."""


class FastPaths(dict[str, FastPath]):
    """By name. It prints as a table."""

    def prove(self, name: str, proof: Callable[[], T], otherwise: str, unless: str | None = None) -> T | None:
        """Run `proof` and return its result, or turn the path off and return None.

        Args:
            otherwise: What happens instead. It begins the one line that a failure logs.
            unless: A reason not to try, which is logged only if it is an `Obstacle`.
        """
        self[name] = FastPath(unless)
        if isinstance(unless, Obstacle):
            self.turn_off(name, otherwise, unless)
        if unless:
            return None
        try:
            with trial():
                return proof()
        except UnsupportedModelError as reason:
            self.turn_off(name, otherwise, str(reason))
            return None

    def turn_off(self, name: str, otherwise: str, reason: str) -> None:
        self[name] = FastPath(reason)
        logger.warning("%s, because %s.", otherwise, reason)

    def ran_eagerly(self, name: str, model_name: str) -> None:
        """Record that a path which passed its start-up check is no longer compiled."""
        if self[name]:
            reason = "Dynamo ran a layer eagerly. Set `TORCH_LOGS=recompiles,graph_breaks` to see why"
            self.turn_off(name, f"`{name}` is now off for {model_name}", reason)

    def needing(self, name: str) -> str | None:
        """The reason not to try a path that builds on `name`."""
        return None if self[name] else f"it needs `{name}`"

    def of(self, role: str) -> "FastPaths":
        """The same, named as those of a second model."""
        return FastPaths({f"{role}/{name}": path for name, path in self.items()})

    def __str__(self) -> str:
        width = max(map(len, self), default=0)
        return "\n".join(f"{name:<{width}}  {path}" for name, path in self.items())
