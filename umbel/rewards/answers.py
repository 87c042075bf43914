"""Finding the answer in a solution and in a completion, and comparing the two, through math-verify."""

import re
import threading
from dataclasses import dataclass
from types import ModuleType
from typing import Any

# GSM8K's solutions end in "#### 72". Their working is full of dollar signs, which would read as LaTeX.
_RESULT_LINE = re.compile(r"####\s*(-?[\d.,]*\d)\s*\Z")
_LATEX_DELIMITER = re.compile(r"\$|\\boxed|\\\(|\\\[")
_TIMEOUT_SECONDS = 5


@dataclass(frozen=True)
class Verdict:
    """`correct` is None where the solution holds no answer to compare with."""

    correct: bool | None
    expected: str = "[unparseable]"
    found: str = "[skipped]"


def check_answer(text: str, solution: Any) -> Verdict:
    """The answer in `text` counts only if it is marked as one, so that listing many numbers earns nothing."""
    math_verify = import_math_verify()
    # The timeout is an alarm signal, which only the main thread can set.
    timeout = _TIMEOUT_SECONDS if threading.current_thread() is threading.main_thread() else None
    solution = "" if solution is None else str(solution)
    if result := _RESULT_LINE.search(solution):
        solution, text = result[1], _RESULT_LINE.sub(r"\\boxed{\1}", text)
    elif "\\" in solution and not _LATEX_DELIMITER.search(solution):
        solution = f"${solution}$"  # or "2\pi" would read as 2

    if not (expected := math_verify.parse(solution, parsing_timeout=timeout)):
        return Verdict(None)
    marked = math_verify.LatexExtractionConfig(boxed_match_priority=0, try_extract_without_anchor=False)
    found = math_verify.parse(text, [marked], extraction_mode="first_match", parsing_timeout=timeout)
    correct = math_verify.verify(expected, found, timeout_seconds=timeout)
    return Verdict(correct, str(expected[-1]), str(found[-1]) if found else "[unparseable]")


def import_math_verify() -> ModuleType:
    try:
        import math_verify
    except ModuleNotFoundError as error:
        raise ImportError(
            "Checking maths answers needs math-verify. Add the `math` extra: in Umbel's folder, run "
            '`pip install ".[math]"`.'
        ) from error
    return math_verify
