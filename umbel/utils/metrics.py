"""Metrics that stay on the device until they are logged, and are aggregated across micro-batches and ranks."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor

from umbel.utils.distributed import Ranks

_SIGNS = {"min": -1, "max": 1}
_LOCK = threading.Lock()  # reward functions log from their own threads
_SQUARED = "\0squared"


class Metrics:
    """An accumulator of metrics. Ranks may record different names, and may record them different numbers of times."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._ratios: dict[str, tuple[Tensor | float, Tensor | float]] = {}
        self._extremes: dict[tuple[str, str], Tensor] = {}

    def ratio(self, name: str, total: Tensor | float, count: Tensor | float) -> None:
        """Report Σ total / Σ count. A name whose count stays 0 is left out."""
        with _LOCK:
            old_total, old_count = self._ratios.get(name, (0.0, 0.0))
            self._ratios[name] = (old_total + total, old_count + count)

    def mean(self, name: str, values: Tensor | float, mask: Tensor | None = None) -> None:
        """Report the mean of all values, or of those that `mask` keeps."""
        values = torch.as_tensor(values).detach().float()
        if mask is None:
            self.ratio(name, values.sum(), values.numel())
        else:
            values, mask = torch.broadcast_tensors(values, mask.bool())
            self.ratio(name, torch.where(mask, values, 0.0).sum(), mask.sum())

    def extreme(
        self, name: str, kind: Literal["min", "max"], values: Tensor | float, mask: Tensor | None = None
    ) -> None:
        """Report the minimum or maximum of all values, or of those that `mask` keeps."""
        signed = torch.as_tensor(values).detach() * _SIGNS[kind]
        best = (signed if mask is None else torch.where(mask, signed, -torch.inf)).max()
        self._extremes[name, kind] = torch.maximum(self._extremes.get((name, kind), best), best)

    def effective_share(self, name: str, weights: Tensor, mask: Tensor) -> None:
        """Report the weights' effective sample size, (Σ w)² / Σ w², as a fraction of their count."""
        self.mean(name, weights, mask)
        self.mean(name + _SQUARED, weights.square(), mask)

    @contextmanager
    def apart(self) -> Iterator[None]:
        """Set the recorded values aside during the block, to keep evaluation and training metrics separate."""
        held = self._ratios, self._extremes
        self._ratios, self._extremes = {}, {}
        try:
            yield
        finally:
            self._ratios, self._extremes = held

    @contextmanager
    def undone_on(self, kind: type[Exception]) -> Iterator[None]:
        """Discard what the block recorded if it raises an error of this kind, so that the block can be retried."""
        with _LOCK:
            held = dict(self._ratios), dict(self._extremes)
        try:
            yield
        except kind:
            self._ratios, self._extremes = held
            raise

    def ratios(self) -> list[tuple[str, float, float]]:
        """Return this rank's ratios as `(name, total, count)` tuples, which are the arguments of `ratio`."""
        return [(name, float(total), float(count)) for name, (total, count) in self._ratios.items()]

    def flush(self) -> dict[str, float]:
        """Return the metrics aggregated over all ranks, and reset them. Every rank must call this."""
        ratios = self.ratios()
        extremes = [(name, kind, float(best)) for (name, kind), best in self._extremes.items()]
        self._ratios, self._extremes = {}, {}

        merged: dict[str, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
        for name, total, count in self._ranks.gather(lambda: ratios):
            merged[name] = (merged[name][0] + total, merged[name][1] + count)
        results = {name: total / count for name, (total, count) in merged.items() if count}
        for name in [name for name in results if name + _SQUARED in results]:
            results[name] = results[name] ** 2 / (results.pop(name + _SQUARED) or 1)
        for name, kind, best in sorted(self._ranks.gather(lambda: extremes)):  # each name's extreme is sorted last
            if best != -torch.inf:
                results[name] = best * _SIGNS[kind]
        return results


class Stopwatch:
    """A record of the seconds spent and the tokens processed in each phase of a step."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_timing = False
        self.seconds: dict[str, float] = defaultdict(float)
        self.tokens: dict[str, int] = defaultdict(int)

    def now(self) -> float:
        """Return the time after a host sync. Call this between phases, and never within one."""
        if self._device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time the block as a phase. A nested phase counts only toward the outer one."""
        start, was_timing, self._is_timing = self.now(), self._is_timing, True
        try:
            yield
        finally:
            self._is_timing = was_timing
        self.seconds[name] += 0 if was_timing else self.now() - start
