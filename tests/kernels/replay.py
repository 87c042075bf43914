"""A CUDA graph's contract on a CPU: a step's operations are recorded once, and replayed on the same buffers.

Whatever a step reads from Python, or from a buffer that has been replaced, is then stale, just as in a graph.
"""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.interpreter import GridExecutor

aten = torch.ops.aten
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2, aten.bincount}


def aliases(values):
    return tree_map_only(torch.Tensor, torch.Tensor.detach, values)


def tensors(values):
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self._overwritten = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        has_mask = func.overloadpacket is aten.index and any(each.dtype == torch.bool for each in tensors(args[1]))
        is_from_host = func.overloadpacket is aten.lift_fresh and args[0].dim()
        if func.overloadpacket in WAITING or has_mask or is_from_host:
            raise RuntimeError(f"{func} makes the host wait for the device")
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        if writes := func._schema.is_mutable:
            written = kwargs.get("out", args[0]).detach()
            self._overwritten.append((written, written.clone()))
        call, result = partial(func, *aliases(args), **aliases(kwargs)), func(*args, **kwargs)
        self.operations.append((call, [] if writes else aliases(tensors(result))))
        return result

    @contextmanager
    def with_triton(self):
        launch = GridExecutor.__call__

        def recorded(executor, *args, **kwargs):
            with _disable_current_modes():
                self.operations.append((partial(launch, executor, *args, **kwargs), []))
                launch(executor, *args, **kwargs)

        with patch.object(GridExecutor, "__call__", recorded), self:
            yield

    def undo(self):
        for tensor, before in reversed(self._overwritten):
            tensor.copy_(before)

    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for call, outputs in self.operations:
                for output, value in zip(outputs, tensors(call()), strict=False):
                    output.copy_(value)


class ReplayedGraphs:
    """In place of `Graphs`. It counts over all its instances."""

    recordings = replays = 0

    def __init__(self, device):
        pass

    def warm_up(self, step):
        step()

    def record(self, step):
        recording = Recording()
        try:
            with recording.with_triton():
                step()
        finally:
            recording.undo()
        type(self).recordings += 1

        def replay():
            type(self).replays += 1
            recording.replay()

        return replay

    def close(self):
        pass

    def forbidding_waits(self):
        return Recording().with_triton()
