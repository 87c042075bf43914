"""Small helpers for tensors and dtypes."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """Return the dtype in which a matrix product of `tensor` would run under the current autocast state."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


def index_tensor(values: ArrayLike, device: torch.device) -> Tensor:
    """Copy integers to `device` as an int64 tensor, without a host sync."""
    return torch.from_numpy(np.array(values, dtype=np.int64)).to(device, non_blocking=True)


def has_native_bf16(on_cpu: bool) -> bool:
    """Return whether the hardware supports bf16 natively. Emulated bf16 is several times slower than fp32."""
    if not on_cpu:
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
