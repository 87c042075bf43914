"""The log files that a run keeps in its `output_dir`. docs/watching.md describes their format.

The files are append-only. Each line names the attempt that wrote it, where an attempt is one start or resume of
training. The start of an attempt records which steps of earlier attempts it replaces.
"""

import math
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

from umbel.report.jsonl import append_lines, plain, read_lines
from umbel.report.transcripts import LoggedTranscript

FORMAT_VERSION = 4
STARTS_FILE = "starts.jsonl"
METRICS_FILE = "metrics.jsonl"
COMPLETIONS_FOLDER = "_completions"  # the underscore keeps `push_to_hub` from publishing users' data


@dataclass(frozen=True)
class LoggedCompletion:
    """One logged completion as JSON values. None stands for a number that is missing or not finite.

    Attributes:
        group: The index of its group among the groups that were logged together.
        row: The index of its prompt in the dataset.
        rewards: The result of each reward function, by name.
        advantage: The scalar advantage, or the mean of `token_advantages` over the tokens that the policy generated.
        length: The number of tokens that the policy generated.
        columns: The row's columns other than `prompt`.
        images: The thumbnail's file name for each of the prompt's images, whether or not the thumbnail was stored.
        transcript: The messages of an episode with tools, an environment or a harness. `completion` is then their text.
        given_prompt: The string or the messages that `prompt` was rendered from.
    """

    group: int
    row: int
    prompt: str
    completion: str
    reward: float | None
    rewards: dict[str, float | None]
    advantage: float | None
    token_advantages: list[float | None] | None
    finished: bool
    length: int
    columns: dict[str, Any]
    extras: dict[str, Any]
    images: list[str] = field(default_factory=list)
    transcript: LoggedTranscript | None = None
    given_prompt: str | list[Any] | None = None

    @classmethod
    def from_line(cls, line: Mapping[str, Any]) -> "LoggedCompletion":
        return cls(**{part.name: line[part.name] for part in fields(cls) if part.name in line})


class RunWriter:
    """A writer that appends to a run's log files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.attempt, self._has_started = _new_attempt(), False

    def start(self, step: int, resumes: str | None = None) -> None:
        """Record that training starts, or that it resumes after `step` steps of the attempt `resumes`.

        An evaluation that ran before the first start belongs to the first attempt.
        """
        if self._has_started:
            self.attempt = _new_attempt()
        self._has_started = True
        self._append(STARTS_FILE, step, [{"resumes": resumes}])

    def metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._append(METRICS_FILE, step, [{"metrics": metrics}])

    def completions(self, step: int, split: str, completions: Sequence[LoggedCompletion]) -> None:
        name = quote(plain(split), safe="")[:200]  # the name of an evaluation set may hold a slash, or anything
        self._append(f"{COMPLETIONS_FOLDER}/{name}.jsonl", step, [{"split": split, **vars(one)} for one in completions])

    def _append(self, name: str, step: int, records: Sequence[Mapping[str, Any]]) -> None:
        time = datetime.now(UTC).isoformat(timespec="microseconds")
        stamp = {"format_version": FORMAT_VERSION, "attempt": self.attempt, "time": time, "step": step}
        append_lines(self.folder / name, ({**stamp, **record} for record in records))


def read_metrics(run: str | Path) -> Iterator[dict[str, Any]]:
    """Yield the lines of the run's metrics file, skipping those that a resume or a restart has replaced."""
    return _current_lines(Path(run), [Path(run, METRICS_FILE)])


def read_completions(run: str | Path) -> Iterator[dict[str, Any]]:
    """Yield the lines of each of the run's completion files, skipping those that a resume or a restart replaced."""
    lines = _current_lines(Path(run), sorted(Path(run, COMPLETIONS_FOLDER).glob("*.jsonl")))
    for line in lines:  # older versions lack some fields
        transcript = line.get("transcript") and {"tools": []} | line["transcript"]
        yield {"images": [], "given_prompt": None} | line | {"transcript": transcript}


def starting_step(run: Path, attempt: str) -> int:
    """Return the number of steps that had been trained when an attempt started."""
    return next((start["step"] for start in _our_lines(run / STARTS_FILE) if start["attempt"] == attempt), 0)


def _current_lines(run: Path, paths: Sequence[Path]) -> Iterator[dict[str, Any]]:
    last_steps = _last_steps(run)
    for path in paths:
        for line in _our_lines(path):
            # If the folder was never trained in, it has only evaluations, and all of them are current.
            if not last_steps or line["step"] <= last_steps.get(line["attempt"], -1):
                yield line


def _last_steps(run: Path) -> dict[str, float]:
    """Return, for each attempt in the current history, its last step that no later attempt has replaced."""
    histories: dict[str | None, dict[str, float]] = {}
    last_steps: dict[str, float] = {}
    for start in _our_lines(run / STARTS_FILE):
        # Before version 4, a start did not say what it resumes, and is taken to follow the one before it.
        earlier = histories.get(start["resumes"], {}) if start.get("resumes") else last_steps
        last_steps = {attempt: min(last, start["step"]) for attempt, last in earlier.items() if start["step"]}
        last_steps[start["attempt"]] = math.inf
        histories[start["attempt"]] = last_steps
    return last_steps


def _our_lines(path: Path) -> Iterator[dict[str, Any]]:
    for line in read_lines(path):
        version = line.get("format_version")
        if not isinstance(version, int):  # another program has a file of this name
            continue
        if version > FORMAT_VERSION:
            raise ValueError(
                f"{path} has format version {version}, and this Umbel reads up to {FORMAT_VERSION}. Upgrade Umbel."
            )
        yield line


def _new_attempt() -> str:
    return uuid.uuid4().hex[:12]  # `random` would repeat the id, because a resumed run has the same seed
