"""Moving the optimizer's state to the host while the policy samples."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn


class OptimizerState:
    """The entries of optimizers' states that are waiting on the host. They stay valid there, so they can be saved."""

    def __init__(self) -> None:
        self._away: list[tuple[dict[str, Any], str, torch.device]] = []

    def to_host(self, optimizers: Iterable[Any], model: nn.Module) -> None:
        """Move the state that `optimizers` keep for the parameters of `model`."""
        for state in (optimizer.state.get(each, {}) for optimizer in optimizers for each in model.parameters()):
            for name, value in state.items():
                if isinstance(value, Tensor) and value.is_cuda and value.dim():
                    # This copies into pinned memory, which torch keeps for the next rollout.
                    state[name] = value.to("cpu", non_blocking=True)
                    self._away.append((state, name, value.device))
        for device in {device for *_, device in self._away}:
            torch.cuda.current_stream(device).synchronize()
        if self._away:
            torch.cuda.empty_cache()  # vLLM cannot use memory that torch has cached.

    def to_device(self) -> None:
        """Move everything back. If that runs out of memory, a later call moves the rest."""
        while self._away:
            state, name, device = self._away[-1]
            state[name] = state[name].to(device, non_blocking=True)
            self._away.pop()
