"""Checking a maths answer in a process of its own. So any thread may ask, nothing is printed, and every wait ends."""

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

_KILL_SECONDS = 20.0  # the checker limits each of its three stages itself, but a loop in C would not notice


@dataclass(frozen=True)
class Verdict:
    """`correct` is None where the solution holds no answer to compare with."""

    correct: bool | None
    expected: str = "[unparseable]"
    found: str = "[skipped]"


def check_answer(text: str, solution: Any) -> Verdict:
    """The solution may be a number, verl's dict with a 'ground_truth', or a list of which any one is right."""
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
    if isinstance(solution, float):  # str would write 1e-07, in which LaTeX sees Euler's number
        solution = format(Decimal(repr(solution)), "f") if math.isfinite(solution) else None
    return _checker(os.getpid()).ask(text, "" if solution is None else str(solution))


def require_math_verify() -> None:
    if importlib.util.find_spec("math_verify") is None:
        raise ImportError(
            "Checking maths answers needs math-verify. Add the `math` extra: in Umbel's folder, run "
            '`pip install ".[math]"`.'
        )


class _Checker:
    """Its process ends with this one, whose end closes its input."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None

    def ask(self, text: str, solution: str) -> Verdict:
        with self._lock:
            process, self._process = self._process, None  # it is kept only if it answers, and so stays in step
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
        start_new_session=True,  # Ctrl-C lets the step end, and the step needs it
    )
    if not process.stdout.readline():
        raise ImportError(
            "math-verify is installed, but does not start. Run `python -c 'import math_verify'` to see why."
        )
    return process
