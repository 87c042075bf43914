"""A simulated `cuda:0` with real values, for a CPU build of torch. Import this package before torch.

Its tensors are plain `torch.Tensor`s under the real CUDA dispatch key, so autocast, autograd's device thread and every
CUDA branch of Trainer and Umbel run unchanged. Each kernel checks CUDA's rules and then runs the CPU kernel on the same
memory. The device counts launches, host syncs and bytes, raises when its memory runs out, and captures and replays CUDA
graphs. It cannot show races between streams, faults in Inductor's generated code, or speed.
"""

from tests.simulated.device import native  # noqa: I001 - it must load before torch
from tests.simulated.device import api, kernels
from tests.simulated.device.state import card, observed, one_launch

kernels.register()
api.install()

__all__ = ["card", "native", "observed", "one_launch"]
