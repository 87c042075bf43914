"""The simulated card, each thread's state on it, and the events that tests count."""

import threading
import warnings
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from tests.simulated.device.native import allocated, peak


@dataclass
class Card:
    """An H100, until a test changes it.

    Attributes:
        taken: The bytes that other processes hold.
        keeps_capture_mode: As before torch 2.13, a failed capture leaves the generator in capture mode.
    """

    name: str = "Simulated"
    major: int = 9
    minor: int = 0
    total_memory: int = 80 * 2**30
    taken: int = 0
    multi_processor_count: int = 132
    shared_memory_per_block_optin: int = 232448
    memory_clock_rate: int = 2619000
    memory_bus_width: int = 5120
    keeps_capture_mode: bool = False
    generator_is_capturing: bool = False
    sync_debug_mode: int | str = 0

    @property
    def free(self):
        return self.total_memory - self.taken - allocated.value

    def reset(self):
        self.__init__()


class _Thread(threading.local):
    graph = None
    stream = None
    is_in_kernel = False


card, thread, generator = Card(), _Thread(), torch.Generator()
captures = set()
_observers = []


def report(kind, name):
    """Check and announce a "launch", "sync", "upload", "download", "capture", "replay" or "stream wait"."""
    if thread.is_in_kernel:
        return
    if kind in ("sync", "upload", "download") and (
        spoiled := list(captures) if name == "synchronize" else [thread.graph]
    ):
        for graph in filter(None, spoiled):  # a device-wide sync invalidates the captures of other threads too
            graph.is_invalid = True
        if any(spoiled):
            raise RuntimeError(f"CUDA error: operation not permitted when stream is capturing ({name})")
    if kind == "sync" and card.sync_debug_mode and name != "synchronize":
        if card.sync_debug_mode in (2, "error"):
            raise RuntimeError(f"called a synchronizing CUDA operation ({name})")
        warnings.warn(f"called a synchronizing CUDA operation ({name})", stacklevel=4)
    for events in _observers:
        events.append((kind, name))


def require_memory(outputs):
    needed = sum(each.untyped_storage().nbytes() for each in outputs)
    if needed > max(card.free, 0) and not thread.is_in_kernel:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {needed} bytes, and {card.free} are free.")


@contextmanager
def observed():
    """Yield a list that collects the kind and the name of each event, from all threads."""
    _observers.append(events := [])
    try:
        yield events
    finally:
        _observers[:] = [each for each in _observers if each is not events]


@contextmanager
def one_launch(name):
    """Run a stand-in for a fused kernel. Its operations and its temporary tensors are not counted."""
    report("launch", name)
    was_in_kernel, thread.is_in_kernel, earlier_peak = thread.is_in_kernel, True, peak.value
    try:
        yield
    finally:
        thread.is_in_kernel, peak.value = was_in_kernel, max(earlier_peak, allocated.value)
