"""The CUDA stream of colocated vLLM."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class CudaStream:
    """The CUDA stream that vLLM uses, which is current only during calls to vLLM.

    vLLM permanently switches the thread that builds it to a new stream, and later waits on that stream from any thread.
    ZeRO-3's overflow check and the optimizers of bitsandbytes assume that the trainer is still on the default stream.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream: torch.cuda.Stream | None = None

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Run the block on vLLM's stream, after the caller's earlier work and before its later work."""
        if self._device.type != "cuda":
            yield
            return
        callers = torch.cuda.current_stream(self._device)
        if self._stream is None:
            callers.synchronize()  # vLLM has not created its stream yet
        else:
            self._stream.wait_stream(callers)
            torch.cuda.set_stream(self._stream)
        try:
            yield
        finally:
            self._stream = torch.cuda.current_stream(self._device)
            torch.cuda.set_stream(callers)
            callers.wait_stream(self._stream)
