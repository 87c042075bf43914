"""Querying the free and total memory of a CUDA device."""

import torch


def free_bytes(device: torch.device) -> int:
    """Return the bytes that this process can still allocate, including those that torch has cached for reuse."""
    reachable = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return min(reachable, total_bytes(device)) - torch.cuda.memory_allocated(device)


def total_bytes(device: torch.device) -> int:
    """Return the size of the device, or the share of it that `set_per_process_memory_fraction` allows."""
    return int(torch.cuda.mem_get_info(device)[1] * torch.cuda.get_per_process_memory_fraction(device))


def as_text(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if abs(size) >= 2**27 else f"{size / 2**20:.1f} MiB"
