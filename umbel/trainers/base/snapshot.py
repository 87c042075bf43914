"""The state of a run between two steps, kept so that it can still be saved if the next step fails halfway."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor


class Snapshot:
    """A copy of a trainer's `state_dict`, its memory budgets and the random number generators."""

    def __init__(self, state: Mapping[str, Any], budgets: Mapping[str, Any], device: torch.device) -> None:
        self.state, self.budgets, self._device = _copied(state), budgets, device
        self._python, self._numpy, self._cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None

    def restore_generators(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        torch.set_rng_state(self._cpu)
        if self._cuda is not None:
            torch.cuda.set_rng_state(self._cuda, self._device)


def _copied(value: Any) -> Any:
    """Copy containers and tensors, which a step may change in place. Samples stay shared."""
    if isinstance(value, Mapping):
        return {key: _copied(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_copied, value))
    if isinstance(value, Tensor):
        return value.detach().clone()
    return value.copy() if isinstance(value, np.ndarray) and value.flags.writeable else value
