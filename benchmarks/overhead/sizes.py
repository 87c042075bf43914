"""Measure the CPU time and peak memory of every command, on a small and on a large file of English prose.

The model has two layers, so most of the time is Umbel's own: imports, reading the data, start-up checks and saving.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.common.sides import ROOT
from benchmarks.speed.workloads import turn

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARAGRAPHS = [text for page in topics.values() for text in page.split("\n\n") if 100 < len(text) < 600]
TRAIN = "--model_name_or_path model --max_steps 2 --use_peft --output_dir run-{size}"
SAMPLE = "--dataset_name prompts-{size}.jsonl --max_completion_length 16"
REWARD = "--reward_funcs rewards.py:brief"
# These two commands sample for every row, so they read a smaller file.
EVERY_ROW = f"--model_name_or_path model --dataset_name few-{{size}}.jsonl --max_completion_length 16 {REWARD}"
COMMANDS = {
    "env": "",
    "check": "model",
    "data": "chats-{size}.jsonl --trainer sft --model_name_or_path model",
    "sft": f"{TRAIN} --dataset_name chats-{{size}}.jsonl",
    "sft --packing": f"{TRAIN} --dataset_name chats-{{size}}.jsonl",
    "dpo": f"{TRAIN} --dataset_name pairs-{{size}}.jsonl",
    "kto": f"{TRAIN} --dataset_name labeled-{{size}}.jsonl",
    "reward": f"{TRAIN} --dataset_name pairs-{{size}}.jsonl",
    "distillation": f"{TRAIN} {SAMPLE} --teacher_model_name_or_path model",
    "minillm": f"{TRAIN} {SAMPLE} --teacher_model_name_or_path model",
    "rloo": f"{TRAIN} {SAMPLE} {REWARD}",
    "grpo --dry_run": f"{TRAIN} {SAMPLE} {REWARD}",
    "grpo": f"{TRAIN} {SAMPLE} {REWARD} --log_completions",
    "report": "run-{size}",
    "merge": "run-{size} --output_dir merged-{size}",
    "eval": f"{EVERY_ROW} --num_generations 2",
    "generate": f"{EVERY_ROW} --num_generations 2 --output generated-{{size}}.jsonl",
}


def write_inputs(folder: Path, sizes: list[int]) -> None:
    draw = random.Random(0)

    def exchange() -> list[dict]:
        return [turn(role, draw.choice(PARAGRAPHS)) for role in ("user", "assistant")]

    def prompt() -> dict:
        return {"prompt": [each for _ in range(draw.randint(1, 3)) for each in exchange()][:-1]}

    layouts: dict[str, Callable[[], dict]] = {
        "prompts": prompt,
        "chats": lambda: {"messages": prompt()["prompt"] + exchange()[1:]},
        "pairs": lambda: prompt() | {"chosen": exchange()[1:], "rejected": exchange()[1:]},
        "labeled": lambda: prompt() | {"completion": exchange()[1:], "label": draw.random() < 0.5},
    }
    for size in sizes:
        for name, row, count in [*((*each, size) for each in layouts.items()), ("few", prompt, max(size // 100, 8))]:
            (folder / f"{name}-{size}.jsonl").write_text("".join(json.dumps(row()) + "\n" for _ in range(count)))
    (folder / "rewards.py").write_text("def brief(completions, **_):\n    return [-len(str(c)) for c in completions]\n")
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.from_pretrained(TOKENIZER, num_hidden_layers=2, head_dim=16, **shape)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder / "model")


def measure(arguments: str, folder: Path) -> str:
    """Run a command on one thread, and return its CPU time and peak memory as two table cells.

    Linux counts the memory of this process, about 0.5 GB, as the least peak of any child.
    """
    environment = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT), "HF_DATASETS_CACHE": str(folder)}
    with (log := folder / "log.txt").open("w") as file:
        command = [sys.executable, "-m", "umbel", *arguments.split()]
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=file, stderr=file)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"`umbel {arguments}` failed:\n{log.read_text()[-2000:]}")
    return f"{usage.ru_utime + usage.ru_stime:.1f} | {usage.ru_maxrss / 1e6:.1f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 50_000])
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=list(COMMANDS))
    options = parser.parse_args()
    print("| Command |", *(f"{size:,} rows: CPU time (s) | Peak memory (GB) |" for size in options.rows))
    print("|---" * (1 + 2 * len(options.rows)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        write_inputs(Path(folder), options.rows)
        for name in options.commands:
            lines = [f"{name} {COMMANDS[name].format(size=size)}" for size in options.rows]
            print(f"| `{name}` |", *(measure(line, Path(folder)) for line in dict.fromkeys(lines)), flush=True)


if __name__ == "__main__":
    main()
