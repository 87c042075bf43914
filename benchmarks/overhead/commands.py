"""Time `--dry_run` on 100,000 rows, and `umbel generate` against the bare engine on the same prompts."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from transformers import AutoModelForCausalLM, AutoTokenizer

from umbel.cli import main as umbel
from umbel.generation import Engine, Request, Sampling
from umbel.scripts.generate import run

MODEL, ROWS, GROUP, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8, 8, 24


def prompts(count: int) -> list[str]:
    return [f"Chapter {number}. On the morning of day {7 * number}, the ship" for number in range(count)]


def write_rows(path: Path, count: int) -> None:
    path.write_text("".join(json.dumps({"prompt": text, "solution": "1"}) + "\n" for text in prompts(count)))


def dry_run_seconds(folder: Path) -> float:
    write_rows(folder / "many.jsonl", 100_000)
    flags = f"grpo --model_name_or_path {MODEL} --dataset_name many.jsonl --reward_funcs think_format_reward --as_chat"
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "umbel", *flags.split(), "--dry_run"], cwd=folder, check=True)
    return time.perf_counter() - began


def generate_seconds(folder: Path) -> float:
    """Return the command's time from when its engine has passed the start-up checks."""
    write_rows(folder / "few.jsonl", ROWS)
    began, build = [], run._rollouts

    def built(*arguments):
        (rollouts := build(*arguments)).sampler  # noqa: B018
        began.append(time.perf_counter())
        return rollouts

    flags = f"--num_generations {GROUP} --max_completion_length {TOKENS} --output {folder / 'out.jsonl'}"
    with patch.object(run, "_rollouts", built):
        umbel(f"generate --model_name_or_path {MODEL} --dataset_name {folder / 'few.jsonl'} {flags}".split())
    return time.perf_counter() - began[0]


def engine_seconds() -> float:
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32"),
        AutoTokenizer.from_pretrained(MODEL),
    )
    with Engine(model, Sampling(TOKENS, stop_ids=(tokenizer.eos_token_id,))) as engine:
        began = time.perf_counter()
        rows = [ids for ids in tokenizer(prompts(ROWS))["input_ids"] for _ in range(GROUP)]
        for future in [engine.submit(Request(ids, seed)) for seed, ids in enumerate(rows)]:
            future.result()
        return time.perf_counter() - began


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        dry_run, command, engine = dry_run_seconds(Path(name)), generate_seconds(Path(name)), engine_seconds()
    print(f"--dry_run: {dry_run:.1f} s. umbel generate: {command:.1f} s, and the bare engine {engine:.1f} s.")
