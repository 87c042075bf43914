"""How much memory a CUDA device has left."""

import torch


def free_bytes(device: torch.device) -> int:
    """Return the bytes that this process can still allocate, including those that torch has cached for reuse."""
    free, total = torch.cuda.mem_get_info(device)
    allocated = torch.cuda.memory_allocated(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed) - allocated


def as_text(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if abs(size) >= 2**27 else f"{size / 2**20:.1f} MiB"
