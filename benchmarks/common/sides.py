"""The libraries that a benchmark compares. Each one is a *side*, and runs in its own process."""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

ROOT = Path(__file__).parents[2]
# Without these, glibc returns large blocks to the system after each use, which slows TRL more than Umbel.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
OFFLINE |= {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
OUT_OF_MEMORY = re.compile("MemoryError|can't allocate memory")


def summary(results: list[dict]) -> dict:
    steps = [step | {"total": step["sampling"] + step["training"]} for result in results for step in result["steps"]]
    medians = {key: median(step[key] for step in steps) for key in steps[0]}
    return medians | {"peak": max(result["peak_bytes"] for result in results) / 1e9}


class JobError(RuntimeError):
    pass


@dataclass(frozen=True)
class Side:
    """One library in a comparison. Its worker process runs in `folder`, and so imports the Umbel that is there."""

    name: str = "Umbel"
    library: str = "umbel"
    python: str = sys.executable
    folder: Path = ROOT

    def has(self, module: str) -> bool:
        return not subprocess.call(
            [self.python, "-c", f"import importlib.util as u; exit(not u.find_spec({module!r}))"]
        )

    def takes_tools(self) -> bool:
        """Return whether this side supports tools. An older Umbel may have the argument and still reject it."""
        if self.library == "umbel":
            return self.folder == ROOT
        check = "import inspect, trl; exit('tools' not in inspect.signature(trl.GRPOTrainer).parameters)"
        return not subprocess.call([self.python, "-c", check])

    def run(self, worker: str, job: dict) -> dict:
        job = job | {"library": self.library, "is_current": self.library == "umbel" and self.folder == ROOT}
        command = [os.path.abspath(self.python), "-m", worker, json.dumps(job)]
        done = subprocess.run(command, cwd=self.folder, env=os.environ | ALLOCATOR, capture_output=True, text=True)
        if done.returncode == -signal.SIGKILL or (done.returncode and OUT_OF_MEMORY.search(done.stderr)):
            raise MemoryError(f"{self.name} ran out of memory:\n{done.stderr[-500:]}")
        if done.returncode:
            raise JobError(f"{self.name} failed with status {done.returncode}:\n{done.stderr[-3000:]}")
        return json.loads(done.stdout.rpartition("\nRESULT ")[2].splitlines()[0])


def add_side_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--peer",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "PYTHON"),
        help="also run the TRL that this Python interpreter has",
    )
    parser.add_argument("--baseline", metavar="COMMIT", help="also run Umbel as it was at this commit")


@contextmanager
def sides_of(options: argparse.Namespace) -> Iterator[list[Side]]:
    """Yield the sides that the command line selects, with the current Umbel first."""
    with tempfile.TemporaryDirectory() as folder:
        earlier = []
        if options.baseline:
            files = subprocess.check_output(["git", "archive", options.baseline, "umbel"], cwd=ROOT)
            subprocess.run(["tar", "-x"], input=files, cwd=folder, check=True)
            Path(folder, "benchmarks").symlink_to(ROOT / "benchmarks")
            earlier.append(Side(f"Umbel at {options.baseline}", folder=Path(folder)))
        yield [Side(), *earlier, *(Side(name, "trl", python) for name, python in options.peer)]
