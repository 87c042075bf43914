"""Recording a step as a CUDA graph, so that taking it costs the host one launch."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

Step = Callable[[], None]

_MOST_GRAPHS = 64
_RECORDING = threading.Lock()  # another thread's wait for the device would spoil a recording
# Streams are used again, since memory that was cached for one serves no other.
_FREE_STREAMS: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class Graphs:
    """Each graph replaces the one before, and takes over its memory.

    Destroying a graph frees cuBLAS's workspace for its stream, which the stream's other graphs still use. So each
    instance has a stream of its own, and destroys its graphs only all at once.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._stream: torch.cuda.Stream | None = None

    def warm_up(self, step: Step) -> None:
        """Take a step on the stream that records, since kernels and their workspaces cannot be set up in a graph."""
        if len(self._graphs) >= _MOST_GRAPHS:
            self.close()
        with self._side_stream():
            step()

    def record(self, step: Step) -> Step:
        """This takes no step. The function that it returns does."""
        free, total = torch.cuda.mem_get_info(self._device)
        if free < total // 8:  # a graph cannot use what training left cached, nor free it while it records
            torch.cuda.empty_cache()
        graph, pool = torch.cuda.CUDAGraph(), self._graphs[-1].pool() if self._graphs else None
        with self._side_stream():
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        self._graphs.append(graph)
        return graph.replay

    def close(self) -> None:
        """No graph that it has recorded may be replayed after this."""
        with _RECORDING:
            while self._graphs:
                self._graphs.pop().reset()
            if self._stream is not None:
                _FREE_STREAMS[self._device].append(self._stream)
            self._stream = None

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
        with _RECORDING:
            if self._stream is None:
                free = _FREE_STREAMS[self._device]
                self._stream = free.pop() if free else torch.cuda.Stream(self._device)
            torch.cuda.synchronize(self._device)
            with torch.cuda.stream(self._stream):
                yield
            torch.cuda.synchronize(self._device)
