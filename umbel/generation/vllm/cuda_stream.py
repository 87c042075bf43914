"""The CUDA stream of colocated vLLM."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


class CudaStream:
    """Confines vLLM's CUDA stream to vLLM's own calls.

    vLLM switches the thread that builds it to a new stream for good, and later waits on that stream from any thread.
    ZeRO-3's overflow check and bitsandbytes' optimizers assume that the trainer is still on the default stream.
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
            callers.synchronize()  # vLLM has yet to make its stream
        else:
            self._stream.wait_stream(callers)
            torch.cuda.set_stream(self._stream)
        try:
            yield
        finally:
            self._stream = torch.cuda.current_stream(self._device)
            torch.cuda.set_stream(callers)
            callers.wait_stream(self._stream)
