"""Recording a step as a CUDA graph, so that taking it costs the host one launch."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch

Step = Callable[[], None]


class Graphs:
    """Each graph replaces the one before, and takes over its memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last: torch.cuda.CUDAGraph | None = None

    def warm_up(self, step: Step) -> None:
        """Take a step on the stream that records, since kernels and their workspaces cannot be set up in a graph."""
        with self._side_stream():
            step()

    def record(self, step: Step) -> Step:
        """This takes no step. The function that it returns does."""
        free, total = torch.cuda.mem_get_info(self._device)
        if free < total // 8:  # a graph cannot use what training left cached, nor free it while it records
            torch.cuda.empty_cache()
        graph = torch.cuda.CUDAGraph()
        with self._side_stream():
            graph.capture_begin(pool=self._last.pool() if self._last else None, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        self._last = graph
        return graph.replay

    @contextmanager
    def forbidding_waits(self) -> Iterator[None]:
        """Raise wherever the host would wait for the device. In a recording, that can leave CUDA unusable."""
        before = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    @contextmanager
    def _side_stream(self) -> Iterator[None]:
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(_stream(self._device)):
            yield
        torch.cuda.synchronize(self._device)


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same, since memory that was cached for one stream serves no other."""
    return torch.cuda.Stream(device)
