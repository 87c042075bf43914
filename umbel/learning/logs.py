"""Collecting a run's metrics, timing each step, and writing the results to the run's folder."""

import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from umbel.config.base import BaseConfig
from umbel.kernels.compiler import graphs_compiled
from umbel.report.files import RunWriter
from umbel.report.health import RECENT_STEPS, Entry, check_health, health_summary
from umbel.report.trackers import send_record
from umbel.utils.distributed import Ranks
from umbel.utils.metrics import Metrics, Stopwatch

logger = logging.getLogger(__name__)

_PHASES = ("syncing", "sampling", "rewarding", "scoring", "training")
_HEALTH_LOGS = 200


class RunLog:
    """The metrics and timings of a run. Every rank calls these methods, but only the main rank writes.

    Attributes:
        for_trackers: Calls that are put off until the next log, by which time Trainer has opened the trackers.
    """

    def __init__(self, args: BaseConfig, ranks: Ranks) -> None:
        self.metrics, self.stopwatch = Metrics(ranks), Stopwatch(args.device)
        self._args, self._is_main, self._ranks = args, ranks.is_main, ranks.size
        self._writers: dict[Path, RunWriter] = {}
        self._step_began = self._training_began = 0.0
        self._is_warm, self._graphs_before, self._recompiles = False, 0, 0
        self.for_trackers: list[Callable[[], object]] = []
        self._reported: set[str] = set()
        # Each list holds the count since the last log, and the count since the start of the run.
        self._steps, self._empty_steps = [0, 0], [0, 0]

    @property
    def writer(self) -> RunWriter:
        """The writer for the current value of `output_dir`."""
        folder = Path(self._args.output_dir)
        return self._writers.get(folder) or self._writers.setdefault(folder, RunWriter(folder))

    def start(self, step: int, resumes: str | None = None) -> None:
        """Start the log of a run.

        For a resumed run, `step` is its checkpoint's step and `resumes` is the earlier attempt.
        """
        self._is_warm, self._recompiles, self._reported = False, 0, set()
        self._steps, self._empty_steps = [0, 0], [0, 0]
        if self._is_main:
            self.writer.start(step, resumes)

    def send_record(self, record: Mapping[str, Any]) -> None:
        if self._is_main:
            self.for_trackers.append(lambda: send_record(self._args.report_to or [], record))

    def write(self, step: int, logs: Mapping[str, Any]) -> None:
        if self._is_main:
            self.writer.metrics(step, logs)
        while self.for_trackers:
            self.for_trackers.pop(0)()

    def count_step(self, is_empty: bool) -> None:
        self._steps = [count + 1 for count in self._steps]
        self._empty_steps = [count + is_empty for count in self._empty_steps]

    def leave_out_empty_steps(self, logs: dict[str, float]) -> None:
        """Correct Trainer's mean loss, which also averages over the steps that had nothing to train on."""
        for name, steps, empty in zip(("loss", "train_loss"), self._steps, self._empty_steps, strict=True):
            if name in logs and empty:
                loss = logs.pop(name)
                logs.update({name: loss * steps / (steps - empty)} if empty < steps else {})
        self._steps[0] = self._empty_steps[0] = 0

    def check_health(self, history: Sequence[Mapping[str, Any]]) -> None:
        """Warn once about each problem in the metrics, as soon as there are enough steps to judge by."""
        if not self._is_main or history[-1]["step"] < RECENT_STEPS:
            return
        for finding in check_health(_first_and_last_entries(history), vars(self._args)):
            if finding.kind not in self._reported:
                self._reported.add(finding.kind)
                warnings.warn(finding.text, stacklevel=2)

    def summarize_health(self, history: Sequence[Mapping[str, Any]], has_finished: bool) -> None:
        if self._is_main:
            findings = check_health(entries := _first_and_last_entries(history), vars(self._args))
            (logger.warning if findings else print)(health_summary(entries, findings, has_finished))

    def begin_step(self) -> None:
        self.stopwatch.seconds.clear()
        self.stopwatch.tokens.clear()
        self._graphs_before = graphs_compiled()
        self._step_began = self.stopwatch.now()

    def begin_packs(self) -> None:
        self._training_began = self.stopwatch.now()

    def tokens(self, seen: int, truncated_prompts: int | None) -> None:
        """Log the numbers of tokens and of truncated prompts since the start of the run."""
        self.metrics.extreme("num_tokens", "max", seen)
        if truncated_prompts is not None:
            self.metrics.extreme("prompts/cut", "max", truncated_prompts)

    def end_step(self) -> None:
        now = self.stopwatch.now()
        self.stopwatch.seconds["training"] = now - self._training_began
        self.metrics.mean("step_time", now - self._step_began)
        for phase in _PHASES:
            self.metrics.mean(f"time/{phase}", self.stopwatch.seconds[phase])
        for phase, tokens in self.stopwatch.tokens.items():
            # The ranks work in parallel, so their tokens are summed but their seconds are averaged.
            self.metrics.ratio(f"tokens_per_second/{phase}", tokens, self.stopwatch.seconds[phase] / self._ranks)
        self._recompiles += (graphs_compiled() - self._graphs_before) * self._is_warm
        self._is_warm = True
        if self._args.compiler:
            self.metrics.extreme("recompiles", "max", self._recompiles)
        if self._args.device.type == "cuda":
            self.metrics.extreme("memory/peak_gb", "max", torch.cuda.max_memory_allocated(self._args.device) / 2**30)


def _first_and_last_entries(history: Sequence[Mapping[str, Any]]) -> list[Entry]:
    """Return the first and last log entries. The health check reads only these, and a long run may log every step."""
    kept = history if len(history) <= 2 * _HEALTH_LOGS else [*history[:_HEALTH_LOGS], *history[-_HEALTH_LOGS:]]
    return [(entry["step"], entry) for entry in kept]
