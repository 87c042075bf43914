"""Run the essential GPU tests and then the GPU benchmarks in order of importance, offline and within a time limit.

Each result is written as soon as it is ready. A job that would not finish in time is left for the next invocation,
which continues from the results in the output folder unless the code has changed.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

from benchmarks.common.sides import OFFLINE, OUT_OF_MEMORY, ROOT, Side, summary

TESTS = "GPU tests"
COLUMNS = ["Job", "Step (s)", "Sampling (s)", "Training (s)", "Tokens sampled", "Peak memory (GB)", "Start-up (s)"]
COLUMNS += ["Time over Umbel's", "Target", "Notes"]
VARIANTS = {
    "drafts and int8": {"kv_cache_dtype": "int8"},
    "drafts": {},
    "int8": {"kv_cache_dtype": "int8", "num_draft_tokens": 0},
    "neither": {"num_draft_tokens": 0},
    "adaptive prompts": {"adaptive_prompts": True},
    "offloaded and tiled": {"activation_offloading": True, "tiled_mlp": True},
}


@dataclass(frozen=True)
class Job:
    """One workload with a library's default options, or with one of the `VARIANTS`.

    `seconds` is an estimate of the job's total time on an H100.
    """

    shape: str
    workload: str
    lora: bool
    target: str
    seconds: int
    warm_up: int = 1
    steps: int = 2
    gibibytes: int | None = None
    peer: str | None = None
    variant: str = ""
    is_4_bit: bool = False

    @property
    def title(self) -> str:
        memory = f", in {self.gibibytes} GiB" if self.gibibytes else ""
        method = " with QLoRA" if self.is_4_bit else " with LoRA" * self.lora
        return f"{self.shape}{method}, {self.workload}{memory}{self.variant and f', {self.variant}'}"

    @property
    def name(self) -> str:
        return f"{self.title}: {self.peer or 'Umbel'}"

    def on(self, peer: str, target: str, seconds: int) -> "Job":
        return replace(self, peer=peer, target=target, seconds=seconds, steps=1)


SMALL, LARGE = Job("1.7b", "reasoning", False, "3.8 s", 100), Job("8b", "reasoning", True, "8 s", 110)
# Start-up has compiled the layers, so a long workload needs no warm-up step.
LONG, KTO = Job("1.7b", "long", False, "135 s", 190, warm_up=0, steps=1), Job("1.7b", "KTO", False, "", 60)
PREDICTABLE = replace(LONG, workload="long and predictable", target="")
LONGEST = Job("8b", "128,000 tokens", True, "it fits in 80 GB", 360, warm_up=0, steps=1, is_4_bit=True)
JOBS = [
    SMALL,
    SMALL.on("TRL with vLLM", "2×", 130),
    LARGE,
    LONG,
    replace(PREDICTABLE, variant="drafts and int8", target="75 s"),
    Job("1.7b", "documents", False, "under 50 GB", 60),
    SMALL.on("TRL", "7×", 90),
    KTO,
    KTO.on("TRL", "2×", 50),
    Job("8b", "medium", True, "it fits", 120, warm_up=0, steps=1, gibibytes=24),
    LONGEST,
    LARGE.on("TRL with vLLM", "2×", 200),
    replace(LONG, shape="8b", lora=True, target="250 s", seconds=320),
    LONG.on("TRL with vLLM", "1.4×", 330),
    *(replace(PREDICTABLE, variant=variant) for variant in ("drafts", "int8", "neither")),
    replace(SMALL, variant="adaptive prompts"),
    replace(LARGE, variant="offloaded and tiled", target=""),
]
REHEARSAL = [replace(job, shape="tiny", workload="toy", seconds=1) for job in (SMALL, SMALL.on("TRL", "", 1), LARGE)]
REHEARSAL[-1] = replace(REHEARSAL[-1], variant="drafts and int8")
REHEARSAL += [replace(LONGEST, shape="tiny", workload="long toy", seconds=1, variant="offloaded and tiled")]


def run(command: list[str], log: Path, seconds: float) -> int | None:
    """Run a command and return its exit status, or None if it timed out.

    The command is stopped with SIGKILL, because SIGTERM would make a trainer save a checkpoint first.
    """
    with log.open("w") as output:
        options = {"stdout": output, "stderr": subprocess.STDOUT, "env": os.environ | OFFLINE}
        process = subprocess.Popen(command, cwd=ROOT, start_new_session=True, **options)
        try:
            return process.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def run_tests(log: Path, seconds: float) -> dict:
    workers = ["-n", str(min(os.cpu_count() or 1, 8))] if find_spec("xdist") else ["-o", "addopts="]
    status = run([sys.executable, "-m", "pytest", "-v", "-m", "essential", *workers, "tests/test_gpu.py"], log, seconds)
    text = log.read_text()
    counts = ", ".join(f"{text.count(f' {word} ')} {word.lower()}" for word in ("PASSED", "FAILED", "SKIPPED"))
    return {"notes": counts + {0: "", None: "; timed out"}.get(status, f"; see {log.name}"), "failed": bool(status)}


def run_benchmark(job: Job, side: Side, device: str, log: Path, seconds: float) -> dict | None:
    """Run one job and return its result, or None if it timed out."""
    asked = {name: getattr(job, name) for name in ("shape", "workload", "warm_up", "steps", "gibibytes")}
    asked |= {"library": side.library, "device": device, "vllm": job.peer == "TRL with vLLM"}
    asked |= {"settings": "qlora" if job.is_4_bit else "lora" if job.lora else "defaults"}
    asked |= {"options": VARIANTS.get(job.variant, {})}
    status = run([side.python, "-m", "benchmarks.gpu.worker", json.dumps(asked)], log, seconds)
    text = log.read_text()
    if "\nRESULT " in text:
        return json.loads(text.rpartition("\nRESULT ")[2].splitlines()[0])
    notes = "out of memory" if OUT_OF_MEMORY.search(text) else "failed"
    return None if status is None else {"notes": f"{notes}; see {log.name}", "failed": not job.peer}


def find_peer(job: Job) -> Side | None:
    """Find a TRL that can run the job: in this environment, or else in the newest one that `make bench` created."""
    pythons = [sys.executable, *map(str, sorted(ROOT.glob(".venv-trl-*/bin/python"), reverse=True))]
    sides = (Side("TRL", "trl", python) for python in pythons)
    return next((each for each in sides if each.has("trl") and (job.peer == "TRL" or each.has("vllm"))), None)


def checksum(rehearses: bool) -> int:
    paths = sorted([*ROOT.glob("umbel/**/*.py"), *ROOT.glob("benchmarks/**/*.py"), ROOT / "tests/test_gpu.py"])
    return zlib.crc32(b"".join(path.read_bytes() for path in paths), rehearses)


def as_table(results: dict[str, dict], jobs: list[Job]) -> str:
    rows = [[TESTS, *[""] * 8, results.get(TESTS, {}).get("notes", "not run yet")]]
    for job in jobs:
        result, ours = results.get(job.name, {"notes": "not run yet"}), results.get(f"{job.title}: Umbel", {})
        cells = [""] * 7
        if "steps" in result:
            figures = summary([result])
            ratio = f"{figures['total'] / summary([ours])['total']:.2f}×" if job.peer and "steps" in ours else ""
            cells = [f"{figures[key]:.3g}" for key in ("total", "sampling", "training")]
            cells += [f"{figures['tokens']:.0f}", f"{figures['peak']:.1f}", f"{result['start_up']:.0f}", ratio]
        rows.append([job.name, *cells, job.target, result.get("notes", "")])
    device = next((each["device"] for each in results.values() if "device" in each), "an unknown device")
    lines = [f"| {' | '.join(row)} |" for row in (COLUMNS, ["---"] * len(COLUMNS), *rows)]
    return "\n".join([f"# Umbel on {device}", "", *lines, ""])


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "outputs/gpu-report", help="the folder for the results")
    parser.add_argument("--minutes", type=float, default=8.75, help="the time limit. Default: %(default)s")
    parser.add_argument("--rehearse", action="store_true", help="run tiny workloads on the CPU")
    options = parser.parse_args(arguments)
    deadline, folder = time.monotonic() + 60 * options.minutes, options.output
    if not options.rehearse and subprocess.call(
        [sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]
    ):
        parser.exit(1, "There is no CUDA device. For a dry run on the CPU, add --rehearse.\n")
    jobs, stored = REHEARSAL if options.rehearse else JOBS, folder / "results.json"
    folder.mkdir(parents=True, exist_ok=True)
    earlier = json.loads(stored.read_text()) if stored.exists() else {}
    code = checksum(options.rehearse)
    results = earlier["results"] if earlier.get("code") == code else {}

    def keep(name: str, result: dict | None) -> None:
        results.update({name: result} if result else {})
        stored.write_text(json.dumps({"code": code, "results": results}, indent=1))
        (folder / "report.md").write_text(as_table(results, jobs))
        print(f"{name}: {'timed out' if result is None else result.get('notes') or 'done'}", flush=True)

    if TESTS not in results:
        keep(TESTS, run_tests(folder / "tests.log", (deadline - time.monotonic()) / 4))
    for number, job in enumerate(jobs):
        if job.name in results or job.seconds > deadline - time.monotonic():
            continue
        if (side := find_peer(job) if job.peer else Side()) is None:
            keep(job.name, {"notes": "not installed"})
            continue
        device = "cpu" if options.rehearse else "cuda"
        keep(job.name, run_benchmark(job, side, device, folder / f"job-{number}.log", deadline - time.monotonic()))
    print(f"\n{as_table(results, jobs)}\nThe results are in {folder}.")
    if any(job.name not in results for job in jobs):
        print("Run the command again for the jobs that have not run yet.")
    return int(any(result.get("failed") for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
