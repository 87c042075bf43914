"""Activation offloading, which keeps the input of each checkpointed layer in host memory until the backward pass."""

import logging
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from umbel.utils.memory import host_bytes

logger = logging.getLogger(__name__)

# torch rounds each pinned allocation up to a power of two. Equal blocks avoid that, and serve passes of any length.
_BLOCK_BYTES = 2**24


class Offloader:
    """The pinned memory and the side stream with which the layers on one device are offloaded.

    Two rules keep the streams in order. A copy starts after all the work that the compute stream already has, and its
    device tensor stays referenced until the compute stream has waited for it. `record_stream` is therefore not needed.
    It would delay the reuse of each tensor for as long as the host runs ahead of the device.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._api = device, torch.get_device_module(device)
        self._stream = self._api.Stream(device)
        self._in_flight: list[Tensor] = []
        self._free: list[Tensor] = []  # Only the side stream uses the blocks, so reusing one cannot cause a race.
        self._latest: Callable[[], _Stored | None] = lambda: None
        self._has_warned = False

    def run(self, checkpointed: Callable[..., Any], function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        """Call `checkpointed(function, *args)`, and copy the layer's input to the host while the layer runs."""
        # Autograd keeps the hooks, so they must not refer to the input itself.
        own = args[0].data_ptr(), args[0].shape

        def pack(tensor: Tensor) -> "Tensor | _Stored":
            # The other arguments are shared by all layers, so moving them would free nothing.
            is_input = (tensor.data_ptr(), tensor.shape) == own and tensor.is_contiguous()
            return self._store(tensor) if is_input and self._reserve(tensor.nbytes) else tensor.detach()

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, self._load):
                return checkpointed(function, *args, **keywords)
        finally:
            self._wait()

    def _reserve(self, size: int) -> bool:
        """Make sure that there are free blocks for `size` bytes, or return False if the host has no room for them."""
        if (lacking := -(-size // _BLOCK_BYTES) - len(self._free)) <= 0:
            return True
        if lacking * _BLOCK_BYTES > host_bytes():
            if not self._has_warned:
                logger.warning("The host has too little free memory, so some layers are not offloaded.")
            self._has_warned = True
            return False
        pins = self._device.type == "cuda"
        self._free += [
            torch.empty(_BLOCK_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pins) for _ in range(lacking)
        ]
        return True

    def _store(self, tensor: Tensor) -> "_Stored":
        blocks = [self._free.pop() for _ in range(0, tensor.nbytes, _BLOCK_BYTES)]
        stored = _Stored(blocks, tensor.shape, tensor.dtype, self._latest())
        weakref.finalize(stored, self._free.extend, blocks)
        self._latest = weakref.ref(stored)
        self._start_copy(tensor.detach(), blocks, to_host=True)
        return stored

    def _load(self, stored: "Tensor | _Stored") -> Tensor:
        """Return a layer's input, and prefetch the previous layer's, whose backward pass comes next."""
        if isinstance(stored, Tensor):
            return stored
        tensor = self._start_loading(stored) if stored.prefetched is None else stored.prefetched
        self._wait()
        before, stored.before, stored.prefetched = stored.before, None, None
        if before is not None:
            before.prefetched = self._start_loading(before)
        return tensor

    def _start_loading(self, stored: "_Stored") -> Tensor:
        tensor = torch.empty(stored.shape, dtype=stored.dtype, device=self._device)
        self._start_copy(tensor, stored.blocks, to_host=False)
        return tensor

    def _start_copy(self, tensor: Tensor, blocks: list[Tensor], to_host: bool) -> None:
        self._in_flight.append(tensor)
        self._stream.wait_stream(self._api.current_stream(self._device))
        with self._api.stream(self._stream):
            for part, block in zip(tensor.view(-1).view(torch.uint8).split(_BLOCK_BYTES), blocks, strict=True):
                target, source = (block[: len(part)], part) if to_host else (part, block[: len(part)])
                target.copy_(source, non_blocking=True)

    def _wait(self) -> None:
        """Make the compute stream wait for all copies. The host does not wait."""
        self._api.current_stream(self._device).wait_stream(self._stream)
        self._in_flight.clear()


class _Stored:
    """A layer's input on the host. `before` is the previous layer's input."""

    def __init__(self, blocks: list[Tensor], shape: torch.Size, dtype: torch.dtype, before: "_Stored | None") -> None:
        self.blocks, self.shape, self.dtype, self.before = blocks, shape, dtype, before
        self.prefetched: Tensor | None = None
