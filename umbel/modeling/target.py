"""Where and how a model is going to run, which is what its fast paths must be proven for."""

from dataclasses import dataclass
from importlib.util import find_spec

import torch
from transformers import PreTrainedModel

from umbel.kernels.compiler import Compiler
from umbel.modeling.fast_paths import Obstacle


@dataclass(frozen=True)
class Target:
    """The model itself may still be elsewhere, as it is before an engine shards it.

    Attributes:
        precision: The dtype of matrix products, if it is not the weights'.
        compiler: None if nothing is to be compiled.
        casts_weights: Whether the weights will be cast to `precision`, as FSDP2 and DeepSpeed do.
        hooks_modules: Whether an engine will hook every module, as ZeRO-3 does.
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
        """Where the model is, under the present autocast, and compiled on CUDA."""
        kind = model.device.type
        precision = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return cls(model.device, precision, Compiler() if kind == "cuda" else None)

    @property
    def is_accelerator(self) -> bool:
        return self.device.type != "cpu"

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, self.precision, enabled=self.precision is not None)

    def without_cuda(self) -> str | None:
        """This and the next two say why a path is not even tried, or else None."""
        return None if self.device.type == "cuda" else "it needs a CUDA device"

    def without_triton(self) -> str | None:
        if not is_current(self.device):
            return Obstacle("the model is not on the current CUDA device")
        return self.without_cuda() or (None if find_spec("triton") else Obstacle("Triton is not installed"))

    def without_compiler(self) -> str | None:
        if self.compiler is None:
            return "`torch_compile` is off"
        return None if self.compiler.is_available() else Obstacle("the environment has switched `torch.compile` off")


def is_current(device: torch.device) -> bool:
    """Triton launches on the current device, wherever its tensors are."""
    return device.type != "cuda" or device.index in (None, torch.cuda.current_device())
