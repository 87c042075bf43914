"""A CUDA graph: kernels are captured with their buffers, and replayed on the same buffers."""

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from tests.simulated.device.native import tensors
from tests.simulated.device.state import captures, card, report, thread


class Graph:
    """A capture changes no value, so the kernels' writes are undone when it ends."""

    def capture_begin(self, *_, **__):
        self._calls, self._overwritten, self._own_memory, self._inputs = [], [], set(), []
        self.is_invalid, thread.graph, card.generator_is_capturing = False, self, True
        captures.add(self)

    def before_kernel(self, given, written):
        storages = [each.untyped_storage() for each in given if each.is_cuda and each.numel()]
        self._inputs += [StorageWeakRef(each) for each in storages if each.data_ptr() not in self._own_memory]
        self._overwritten += [(each, each.clone()) for each in written if each.numel() and 0 not in each.stride()]

    def after_kernel(self, call, outputs, resized=()):
        self._calls += [(call, outputs)] if call else []
        self._own_memory.update(each.untyped_storage().data_ptr() for each in tensors([outputs, resized]))

    def capture_end(self):
        thread.graph = None
        captures.discard(self)
        while self._overwritten:
            torch.Tensor.copy_(*self._overwritten.pop())
        card.generator_is_capturing = self.is_invalid and card.keeps_capture_mode
        if self.is_invalid:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        report("capture", len(self._calls))

    def replay(self):
        report("replay", len(self._calls))
        if any(each.expired() for each in self._inputs):
            raise RuntimeError("The graph reads memory that has been freed since its capture.")
        with torch.no_grad(), torch._C._DisableAutocast():
            for call, outputs in self._calls:
                for output, value in zip(outputs, tensors(call()), strict=False):
                    output.copy_(value)

    def reset(self):
        self._calls = self._inputs = None

    def pool(self):
        return 0, 0
