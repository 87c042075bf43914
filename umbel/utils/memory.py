"""Querying the memory of a CUDA device and of the host."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

_CGROUP = Path("/sys/fs/cgroup")
_HOST_RESERVE = 0.1  # Pinned memory cannot be swapped out, so this share of the host's memory is left to the rest.


def free_bytes(device: torch.device) -> int:
    """Return the bytes that this process can still allocate, including those that torch has cached for reuse."""
    reachable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return min(reachable, total_bytes(device)) - torch.cuda.memory_allocated(device)


def total_bytes(device: torch.device) -> int:
    """Return the size of the device, or the share of it that `set_per_process_memory_fraction` allows."""
    return int(torch.cuda.mem_get_info(device)[1] * torch.cuda.get_per_process_memory_fraction(device))


def host_bytes() -> int:
    """Return the host memory that the processes on this machine can still pin, within a container's limit if any."""
    memory = psutil.virtual_memory()
    free, total = memory.available, memory.total
    with suppress(OSError, ValueError, KeyError):  # Without a limit, the file is absent or says "max".
        total = min(total, int((_CGROUP / "memory.max").read_text()))
        used = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
        free = min(free, total - int(used["anon"]) - int(used["shmem"]))
    return max(free - int(_HOST_RESERVE * total), 0)


def as_text(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if abs(size) >= 2**27 else f"{size / 2**20:.1f} MiB"
