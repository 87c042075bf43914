"""A run's metrics: gathering them, timing each step, and writing them to its folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from umbel.kernels.compiler import graphs_compiled
from umbel.report.files import RunWriter
from umbel.trainers.base.config import BaseConfig
from umbel.utils.distributed import Ranks
from umbel.utils.metrics import Metrics, Stopwatch

_PHASES = ("syncing", "sampling", "rewarding", "scoring", "training")


class RunLog:
    """Every rank calls these methods, and only the main one writes."""

    def __init__(self, args: BaseConfig, ranks: Ranks) -> None:
        self.metrics, self.stopwatch = Metrics(ranks), Stopwatch(args.device)
        self._args, self._is_main, self._ranks = args, ranks.is_main, ranks.size
        self._writers: dict[Path, RunWriter] = {}
        self._step_began = self._training_began = 0.0
        self._is_warm, self._graphs_before, self._recompiles = False, 0, 0

    @property
    def writer(self) -> RunWriter:
        """For `output_dir` as it now is."""
        folder = Path(self._args.output_dir)
        return self._writers.get(folder) or self._writers.setdefault(folder, RunWriter(folder))

    def start(self, step: int) -> None:
        """Training begins or resumes after `step` steps."""
        self._is_warm, self._recompiles = False, 0
        if self._is_main:
            self.writer.start(step)

    def write(self, step: int, logs: Mapping[str, Any]) -> None:
        if self._is_main:
            self.writer.metrics(step, logs)

    def begin_step(self) -> None:
        self.stopwatch.seconds.clear()
        self.stopwatch.tokens.clear()
        self._graphs_before = graphs_compiled()
        self._step_began = self.stopwatch.now()

    def begin_packs(self) -> None:
        self._training_began = self.stopwatch.now()

    def tokens(self, seen: int, cut_prompts: int | None) -> None:
        """Counts since the run began."""
        self.metrics.extreme("num_tokens", "max", seen)
        if cut_prompts is not None:
            self.metrics.extreme("prompts/cut", "max", cut_prompts)

    def end_step(self) -> None:
        now = self.stopwatch.now()
        self.stopwatch.seconds["training"] = now - self._training_began
        self.metrics.mean("step_time", now - self._step_began)
        for phase in _PHASES:
            self.metrics.mean(f"time/{phase}", self.stopwatch.seconds[phase])
        for phase, tokens in self.stopwatch.tokens.items():
            # The ranks work at the same time, so their tokens add up and their seconds do not.
            self.metrics.ratio(f"tokens_per_second/{phase}", tokens, self.stopwatch.seconds[phase] / self._ranks)
        self._recompiles += (graphs_compiled() - self._graphs_before) * self._is_warm
        self._is_warm = True
        if self._args.compiler:
            self.metrics.extreme("recompiles", "max", self._recompiles)
        if self._args.device.type == "cuda":
            self.metrics.extreme("memory/peak_gb", "max", torch.cuda.max_memory_allocated(self._args.device) / 2**30)
