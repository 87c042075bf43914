"""Keeping a trainer usable after another config or trainer has been made in the same process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from accelerate import Accelerator, PartialState


class AcceleratorStateCopy:
    """Gives an accelerator its own copy of accelerate's process-wide state, which every new config clears.

    All instances of each of accelerate's state classes share one `__dict__`, which is how this reaches that state.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        self._shared = [vars(accelerator.state), vars(PartialState())]
        self._own = [dict(each) for each in self._shared]
        accelerator.state.__dict__ = self._own[0]

    def install(self) -> None:
        """Make the copy the process-wide state, which accelerate's optimizers and data loaders read."""
        self._write(self._own)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Install the copy, and afterwards put back the state that a newer config may have set up for its trainer."""
        before = [dict(each) for each in self._shared]
        self.install()
        try:
            yield
        finally:
            self._write(before)

    def _write(self, states: list[dict[str, Any]]) -> None:
        for shared, state in zip(self._shared, states, strict=True):
            shared.update(state)  # before removing anything, so that another thread never finds it empty
            for name in shared.keys() - state.keys():
                del shared[name]
