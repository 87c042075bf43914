"""Checking math answers in a subprocess, so that checks work from any thread, print nothing, and always time out."""

import functools
import importlib.util
import json
import math
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

_KILL_SECONDS = 20.0  # the checker times out each of its three stages, but cannot interrupt a loop in C


@dataclass(frozen=True)
class Verdict:
    """The result of checking an answer. `correct` is None if the solution holds no answer to compare with."""

    correct: bool | None
    expected: str = "[unparseable]"
    found: str = "[skipped]"


def check_answer(text: str, solution: Any) -> Verdict:
    """Check the answer in `text` against a solution.

    The solution may be a string, a number, verl's dict with a 'ground_truth', or a list of acceptable answers.
    """
    if isinstance(solution, Mapping):
        if "ground_truth" not in solution:
            raise ValueError(
                f"A solution is the dict {solution!r:.80}. Name the answer within it by a dotted path, as in "
                "`--solution_column answer.value`."
            )
        return check_answer(text, solution["ground_truth"])
    if isinstance(solution, list | tuple):
        verdicts = [check_answer(text, each) for each in solution]
        return max(verdicts, key=lambda each: (bool(each.correct), each.correct is not None), default=Verdict(None))
    if isinstance(solution, float):  # `str` would give 1e-07, whose "e" is parsed as Euler's number
        solution = format(Decimal(repr(solution)), "f") if math.isfinite(solution) else None
    return _checker(os.getpid()).ask(text, "" if solution is None else str(solution))


def require_math_verify() -> None:
    if importlib.util.find_spec("math_verify") is None:
        raise ImportError(
            "Checking math answers needs math-verify. Add the `math` extra: in Umbel's folder, run "
            '`pip install ".[math]"`.'
        )


class _Checker:
    """A client of the checker subprocess. The subprocess exits with this process, when its standard input closes."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None

    def ask(self, text: str, solution: str) -> Verdict:
        with self._lock:
            # It is reused only if it answers, so replies never get out of sync.
            process, self._process = self._process, None
            process = process if process and process.poll() is None else _start()
            (killer := threading.Timer(_KILL_SECONDS, process.kill)).start()
            try:
                with suppress(BrokenPipeError):
                    print(json.dumps([text, solution]), file=process.stdin, flush=True)
                if answer := process.stdout.readline():
                    self._process = process
                    return Verdict(*json.loads(answer))
                return Verdict(False, solution, "[too hard to check]")
            finally:
                killer.cancel()
                if self._process is None:
                    process.kill()
                    process.wait()


@functools.cache
def _checker(_process: int) -> _Checker:
    return _Checker()


def _start() -> Any:
    require_math_verify()
    process: Any = subprocess.Popen(
        [sys.executable, "-P", str(Path(__file__).with_name("answer_checker.py"))],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        text=True,
        start_new_session=True,  # after Ctrl-C the current step still finishes, and it needs the checker
    )
    if not process.stdout.readline():
        raise ImportError(
            "math-verify is installed, but does not start. Run `python -c 'import math_verify'` to see why."
        )
    return process
