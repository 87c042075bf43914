"""Measure how the time to write the HTML report grows with the number of steps in a run's log."""

import argparse
import random
import tempfile
import time
from pathlib import Path

from tests.report.runs import completion, started
from umbel.report import write_report

METRICS, GROUPS, GENERATIONS, CHARACTERS = 40, 2, 8, 1000


def write_log(folder: Path, steps: int) -> None:
    """Log one step through the real writer, and repeat its lines for the other steps, which is much faster."""
    writer = started(folder)
    writer.metrics(1, {"step_time": 1.0} | {f"metric_{number}": random.random() for number in range(METRICS - 1)})
    text = "word " * (CHARACTERS // 5)
    logged = [completion(text, random.random(), number // GENERATIONS) for number in range(GROUPS * GENERATIONS)]
    writer.completions(1, "train", logged)
    for path in (folder / "metrics.jsonl", folder / "_completions/train.jsonl"):
        lines = path.read_text()
        with path.open("a") as file:
            file.writelines(lines.replace('"step": 1,', f'"step": {step},') for step in range(2, steps + 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, nargs="+", default=[100, 1000, 10_000])
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print("| Steps | Log (MB) | Page (MB) | Least CPU time (s) | Per step (ms) |\n|---|---|---|---|---|")
    for steps in options.steps:
        with tempfile.TemporaryDirectory() as name:
            write_log(folder := Path(name), steps)
            seconds = []
            for _ in range(options.repeats):
                began = time.process_time()
                write_report([folder], page := folder / "report.html")
                seconds.append(time.process_time() - began)
            log, size = sum(path.stat().st_size for path in folder.rglob("*.jsonl")) / 1e6, page.stat().st_size / 1e6
        print(f"| {steps:,} | {log:.0f} | {size:.1f} | {min(seconds):.2f} | {1000 * min(seconds) / steps:.2f} |")


if __name__ == "__main__":
    main()
