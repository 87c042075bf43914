"""The device and settings with which a model will run, and for which its fast paths must be checked."""

from dataclasses import dataclass
from importlib.util import find_spec

import torch
from transformers import PreTrainedModel

from umbel.kernels.compiler import Compiler
from umbel.modeling.fast_paths import Obstacle


@dataclass(frozen=True)
class Target:
    """The device and settings with which a model will run.

    The model may still be on another device, for example before FSDP2 or DeepSpeed shards it.

    Attributes:
        precision: The compute dtype, or None if it is the weights' dtype.
        compiler: The compiler to use, or None if compilation is off.
        casts_weights: Whether the weights will be cast to `precision`, as FSDP2 and DeepSpeed do.
        hooks_modules: Whether the distributed backend will add hooks to every module, as ZeRO-3 does.
        checkpoints: Whether training uses gradient checkpointing.
    """

    device: torch.device
    precision: torch.dtype | None = None
    compiler: Compiler | None = None
    casts_weights: bool = False
    hooks_modules: bool = False
    checkpoints: bool = False

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Target":
        """Return the target for the model's current device and the current autocast state, with compilation on CUDA."""
        kind = model.device.type
        precision = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return cls(model.device, precision, Compiler() if kind == "cuda" else None)

    @property
    def is_accelerator(self) -> bool:
        return self.device.type != "cpu"

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.precision, enabled=self.precision is not None)

    def without_cuda(self) -> str | None:
        """Return the reason to skip a fast path that needs CUDA, or None if the path can be checked."""
        return None if self.device.type == "cuda" else "it needs a CUDA device"

    def without_triton(self) -> str | None:
        """Return the reason to skip a fast path that needs Triton, or None if the path can be checked."""
        if not is_current(self.device):
            return Obstacle("the model is not on the current CUDA device")
        return self.without_cuda() or (None if find_spec("triton") else Obstacle("Triton is not installed"))

    def without_compiler(self) -> str | None:
        """Return the reason to skip a fast path that needs `torch.compile`, or None if the path can be checked."""
        if self.compiler is None:
            return "`torch_compile` is off"
        return None if self.compiler.is_available() else Obstacle("the environment has switched `torch.compile` off")


def is_current(device: torch.device) -> bool:
    """Return False for a CUDA device other than the current one, on which Triton launches all its kernels."""
    return device.type != "cuda" or device.index in (None, torch.cuda.current_device())
