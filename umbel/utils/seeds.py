"""Deriving seeds from a run's position, so that random draws are the same after a resume and on every rank."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*parts: int | str) -> int:
    """Hash `parts` to a 63-bit seed. Unlike a sum, the hash gives (1, 2) and (2, 1) unrelated random streams."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1


@contextmanager
def seeded(*parts: int | str) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch during the block, and restore their states afterwards."""
    seed = derive_seed(*parts)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = [torch.accelerator.current_device_index()] if accelerator else []
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cpu"):
            random.seed(seed)
            np.random.seed(seed % 2**32)
            torch.default_generator.manual_seed(seed)
            if accelerator:
                torch.get_device_module(accelerator).manual_seed(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
