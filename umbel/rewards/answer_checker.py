"""A subprocess that compares answers with solutions using math-verify. It reads and writes one JSON line per check.

It is run by file path and imports nothing from Umbel, so that it starts quickly.
"""

import json
import re
import sys

# GSM8K solutions end in "#### 72". Their worked steps are full of dollar signs, which would be parsed as LaTeX.
_RESULT_LINE = re.compile(r"####\s*(-?[\d.,]*\d)\s*\Z")
_LATEX_DELIMITER = re.compile(r"(?<!\\)\$.*(?<!\\)\$|\\boxed|\\\(|\\\[", re.DOTALL)
# A solution counts as prose if it is a single word, or has adjacent words outside LaTeX commands.
_COMMAND = re.compile(r"\\[A-Za-z]+(\{[^{}]*\})?")
_PROSE = re.compile(r"[A-Za-z]{3,}[:,]? +[\w$]|[\w,] +[A-Za-z]{3,}|\A\s*[A-Za-z]{3,}\.?\s*\Z")
_TIMEOUT_SECONDS = 5


def verdict(text: str, solution: str) -> list[bool | str | None]:
    """Compare the answer in `text` with the solution.

    Only a marked answer counts, so listing many numbers earns nothing.
    """
    if result := _RESULT_LINE.search(solution):
        solution, text = result[1], _RESULT_LINE.sub(r"\\boxed{\1}", text)
    elif solution.strip() and not _LATEX_DELIMITER.search(solution) and not _PROSE.search(_COMMAND.sub("#", solution)):
        # Without delimiters, "6+9i" would be parsed as 6.
        solution = "$" + re.sub(r"(?<!\\)\$", r"\\$", " ".join(solution.split())) + "$"

    if not (expected := math_verify.parse(solution, parsing_timeout=_TIMEOUT_SECONDS)):
        return [None]
    marked = math_verify.LatexExtractionConfig(boxed_match_priority=0, try_extract_without_anchor=False)
    found = math_verify.parse(text, [marked], extraction_mode="first_match", parsing_timeout=_TIMEOUT_SECONDS)
    correct = math_verify.verify(expected, found, timeout_seconds=_TIMEOUT_SECONDS)
    return [bool(correct), str(expected[-1]), str(found[-1]) if found else "[unparseable]"]


if __name__ == "__main__":
    answers, sys.stdout = sys.stdout, sys.stderr
    import math_verify

    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        print(json.dumps(verdict(*json.loads(line))), file=answers, flush=True)
