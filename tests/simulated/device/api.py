"""The functions of `torch.cuda`, answered by the simulated card."""

import itertools
import sys
import types
from contextlib import contextmanager

import torch

from tests.simulated.device.graph import Graph
from tests.simulated.device.native import allocated, peak
from tests.simulated.device.state import card, generator, report, thread


class Stream(torch.Stream):
    """Kernels run at once whatever their stream. Tests can see which stream is current, and which waits for which."""

    _numbers = itertools.count()

    def __new__(cls, *_, **__):
        return super().__new__(cls, next(cls._numbers), 0, 1)

    def __init__(self, *_, **__):
        pass

    def synchronize(self):
        report("sync", "stream")

    def wait_stream(self, other):
        report("stream wait", (self, other))


DEFAULT_STREAM = Stream()


def _set_stream(stream):
    thread.stream = stream


@contextmanager
def _on_stream(stream):
    previous, thread.stream = thread.stream, stream or thread.stream
    try:
        yield
    finally:
        thread.stream = previous


def _as_bytes(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _restore(storage, location):
    return _as_bytes(storage).cuda().untyped_storage() if "cuda" in location else None


def _separate(function):
    """Dynamo refuses a function that stands under two names."""
    return function if isinstance(function, type) else lambda *args, **kwargs: function(*args, **kwargs)


def _always(value):
    return lambda *_, **__: value


FUNCTIONS = {
    **dict.fromkeys(["_lazy_init", "init", "set_device", "empty_cache"], _always(None)),
    **dict.fromkeys(["is_available", "is_initialized"], _always(True)),
    **dict.fromkeys(["current_device", "_exchange_device", "_maybe_exchange_device"], _always(0)),
    **dict.fromkeys(["manual_seed", "manual_seed_all"], lambda seed: generator.manual_seed(int(seed) % 2**63 ^ 0x5EED)),
    **dict.fromkeys(["memory_allocated", "memory_reserved"], lambda *_: allocated.value),
    "is_bf16_supported": lambda *_, **__: card.major >= 8,
    "get_per_process_memory_fraction": _always(1.0),
    "device_count": _always(1),
    "get_device_properties": _always(card),
    "get_device_capability": lambda *_: (card.major, card.minor),
    "get_device_name": lambda *_: card.name,
    "get_rng_state": lambda *_: generator.get_state(),
    "set_rng_state": lambda state, *_: generator.set_state(state),
    "max_memory_allocated": lambda *_: peak.value,
    "reset_peak_memory_stats": lambda *_: setattr(peak, "value", allocated.value),
    "mem_get_info": lambda *_: (card.free, card.total_memory),
    "synchronize": lambda *_: report("sync", "synchronize"),
    "get_sync_debug_mode": lambda: card.sync_debug_mode,
    "set_sync_debug_mode": lambda mode: setattr(card, "sync_debug_mode", 0 if mode == "default" else mode),
    "Stream": Stream,
    "default_stream": _always(DEFAULT_STREAM),
    "current_stream": lambda *_: thread.stream or DEFAULT_STREAM,
    "set_stream": _set_stream,
    "stream": _on_stream,
    "CUDAGraph": Graph,
    "graph_pool_handle": _always((0, 0)),
    "is_current_stream_capturing": lambda: thread.graph is not None,
}


def install():
    for name, function in FUNCTIONS.items():
        vars(torch.cuda)[name] = vars(torch.cuda.random)[name] = _separate(function)
    for name in ("synchronize", "empty_cache"):
        vars(torch.accelerator)[name] = _separate(FUNCTIONS[name])
    torch.UntypedStorage.clone = lambda storage: _as_bytes(storage).clone().untyped_storage()  # for `deepcopy`
    torch.serialization.register_package(5, _always(None), _restore)
    # bitsandbytes then uses its kernels in plain torch.
    sys.modules["bitsandbytes.backends.cuda.ops"] = types.ModuleType("ops")
    torch.utils.deterministic.fill_uninitialized_memory = False  # a capture would take that filling for a kernel
