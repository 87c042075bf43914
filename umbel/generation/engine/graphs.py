"""CUDA graph capture of a decoding step, which reduces the step to one launch on the host."""

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from umbel.generation.protocol import EngineError
from umbel.modeling.experts import grouped_mm_syncs

Step = Callable[[], None]

_CAPTURING = threading.RLock()
# These functions synchronize the whole device, which invalidates a capture no matter which thread calls them.
_DEVICE_WIDE = [(owner, name) for owner in (torch.cuda, torch.accelerator) for name in ("synchronize", "empty_cache")]
# Streams are reused, because the allocator cannot give memory that it cached for one stream to another.
_FREE_STREAMS: defaultdict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class HostSyncError(RuntimeError):
    """The error for a step that contains a host sync, and so can never be captured."""


class Graphs:
    """The CUDA graphs of one engine. They share a memory pool, so only one may run at a time.

    Destroying a graph frees the cuBLAS workspace of its stream, which the stream's other graphs still use. Each
    instance therefore has its own stream, and destroys all its graphs together.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._stream: torch.cuda.Stream | None = None

    def __len__(self) -> int:
        return len(self._graphs)

    def warm_up(self, step: Step) -> None:
        """Run a step on the capture stream, because kernels and workspaces cannot be initialized during a capture."""
        with self._side_stream():
            step()

    def capture(self, step: Step, may_sync: bool = True) -> Step:
        """Capture `step` without running it, and return a function that replays it. A failure destroys all graphs."""
        free, total = torch.cuda.mem_get_info(self._device)
        if free < total // 8:  # a capture can neither use nor free the memory that training left cached
            torch.cuda.empty_cache()
        try:
            return self._capture_graph(step, may_sync).replay
        except RuntimeError:
            self.close()
            self._recover()
            raise

    def close(self) -> None:
        """Destroy all the graphs. None of them may be replayed afterward."""
        with _CAPTURING:
            while self._graphs:
                self._graphs.pop().reset()
            if self._stream is not None:
                _FREE_STREAMS[self._device].append(self._stream)
            self._stream = None

    def _capture_graph(self, step: Step, may_sync: bool = True) -> torch.cuda.CUDAGraph:
        graph, pool = torch.cuda.CUDAGraph(), self._graphs[-1].pool() if self._graphs else None
        self._graphs.append(graph)  # before the capture, so that `close` destroys the graph even if that fails
        with self._side_stream(), _holding_device_wide_calls():
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                with _NoHostSyncs() if may_sync else nullcontext():
                    step()
            finally:
                with warnings.catch_warnings(action="ignore"):  # torch warns that an interrupted capture is empty
                    graph.capture_end()
        return graph

    def _recover(self) -> None:
        """Repair the CUDA generator after a failed capture.

        Before torch 2.13, the generator stays in capture mode until another capture succeeds.
        """
        scratch = torch.zeros(1, device=self._device)
        with suppress(RuntimeError):
            self._capture_graph(scratch.zero_)  # type: ignore[arg-type]
        self.close()
        try:
            with torch.random.fork_rng([self._device]):
                scratch.uniform_()
        except RuntimeError as error:
            raise EngineError(
                "A CUDA graph capture failed and left the device unable to draw random numbers. Upgrade to torch 2.13 "
                "or later, or set `generation_backend='generate'`."
            ) from error

    @contextmanager
    def _side_stream(self) -> Iterator[None]:
        with _CAPTURING:
            if self._stream is None:
                free = _FREE_STREAMS[self._device]
                self._stream = free.pop() if free else torch.cuda.Stream(self._device)
            torch.cuda.synchronize(self._device)
            with torch.cuda.stream(self._stream):
                yield
            torch.cuda.synchronize(self._device)


@contextmanager
def _holding_device_wide_calls() -> Iterator[None]:
    """Block device-wide calls from other threads, such as a tool's or a reward function's, until the capture ends.

    Such a call would otherwise fail.
    """

    def held(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            with _CAPTURING:
                return function(*args, **kwargs)

        return call

    originals = {(owner, name): getattr(owner, name) for owner, name in _DEVICE_WIDE}
    try:
        for (owner, name), function in originals.items():
            setattr(owner, name, held(function))
        yield
    finally:
        for (owner, name), function in originals.items():
            setattr(owner, name, function)


class _NoHostSyncs(TorchDispatchMode):
    """A dispatch mode that raises before a host sync reaches CUDA.

    Unlike `set_sync_debug_mode`, it affects only the current thread.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # otherwise Dynamo would run compiled layers eagerly

    def __torch_dispatch__(self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _syncs(operator, args, kwargs or {}):
            raise HostSyncError(f"its forward pass causes a host sync, in {operator}")
        return operator(*args, **kwargs or {})


def _syncs(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    aten, packet = torch.ops.aten, getattr(operator, "overloadpacket", None)
    if packet is aten._to_copy:
        return kwargs.get("device", args[0].device).type != args[0].device.type
    if packet is aten.copy_:
        return args[0].device.type != args[1].device.type
    if packet is aten.index:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    if packet is aten._grouped_mm:
        return grouped_mm_syncs(args[0].device, args[0].dtype)
    reads_values = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(
        getattr(operator, "tags", ())
    )
    return bool(reads_values) and kwargs.get("output_size") is None and args[0].is_cuda
