"""Compare `adaptive_prompts` with plain GRPO and `dynamic_sampling`, by held-out accuracy per sampled token.

A "medium" row asks for one of three two-digit numbers, which a tiny model is pretrained to answer carelessly. An "easy"
row always has the same answer, which the model knows. The answer to a "hard" row is not in its prompt. The mixed task
has a third of each, and the uniform task has only medium rows.
"""

import argparse
import gc
import random
import tempfile
from pathlib import Path
from statistics import mean

import numpy as np
from transformers import PrinterCallback

from benchmarks.learning.comparison import tasks
from benchmarks.learning.comparison.report import with_error
from umbel import GRPOConfig, GRPOTrainer

LEVELS = {"mixed": ("easy", "medium", "hard"), "uniform": ("medium",)}
VARIANTS = {
    "Plain": {},
    "Dynamic sampling": {"dynamic_sampling": True},
    "Adaptive, by row": {"adaptive_prompts": True},
    "Adaptive, by bucket": {"adaptive_prompts": True, "difficulty_column": "level"},
}
ROWS, STEPS, EVALUATIONS = 120, 120, 12


def rows_of(levels: tuple[str, ...], count: int, seed: int) -> list[dict]:
    draw, rows = random.Random(seed), []
    for number, row in enumerate(tasks.place_rows(count, seed)):
        level = levels[number % len(levels)]
        answer = {"easy": "0 0", "medium": row["answer"], "hard": " ".join(f"{draw.randrange(10**4):04}")}[level]
        rows.append({"prompt": f"{level} {row['prompt']}", "answer": answer, "level": level})
    return rows


def texts(step: int, draw: random.Random) -> list[tuple[list[str], list[str]]]:
    def reply(row: dict) -> list[str]:
        if row["level"] == "easy":
            return [*draw.choices(tasks.FILLERS, k=draw.randint(3, 8)), *row["answer"].split(), "</s>"]
        return tasks.careless_reply(row["answer"][:3], draw)

    return [(row["prompt"].split(), reply(row)) for row in rows_of(("easy", "hard", *["medium"] * 8), 40, 100 + step)]


def run(model: str, task: str, options: dict, seed: int) -> tuple[list[float], list[float]]:
    """Return the sampled tokens and the accuracy on held-out medium rows at each evaluation."""
    schedule = {"max_steps": STEPS, "eval_steps": STEPS // EVALUATIONS, "logging_steps": STEPS // EVALUATIONS}
    schedule |= {"eval_strategy": "steps", "eval_on_start": True, "num_generations_eval": 4, "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        settings = tasks.TASKS["tiny"].settings | schedule | {"learning_rate": 1e-3, "output_dir": folder, "seed": seed}
        rows = rows_of(LEVELS[task], ROWS, seed=0), rows_of(LEVELS["uniform"], 96, seed=1)
        trainer = GRPOTrainer(model, tasks.correct, GRPOConfig(**settings | options), *rows)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    logs = trainer.state.log_history
    tokens = [0, *(log["num_tokens"] for log in logs if "reward" in log)]
    return tokens, [log["eval_reward"] for log in logs if "eval_reward" in log]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--tasks", choices=LEVELS, nargs="+", default=list(LEVELS))
    parser.add_argument("--folder", type=Path, default=Path("outputs"), help="where to keep the pretrained model")
    options = parser.parse_args()
    model = tasks.pretrain(options.folder / "selection-tiny-model", [*tasks.WORDS, *LEVELS["mixed"]], texts)
    shares = (0.125, 0.25, 0.5, 1)
    print(f"| Task | Variant | {' | '.join(f'At {share:.0%} of the tokens' for share in shares)} |\n{'|---' * 6}|")
    for task in options.tasks:
        budget = 0.0
        for variant, own in VARIANTS.items():
            if task == "uniform" and variant in ("Dynamic sampling", "Adaptive, by bucket"):  # one bucket is plain GRPO
                continue
            runs = [run(model, task, own, seed) for seed in options.seeds]
            gc.collect()
            budget = budget or mean(tokens[-1] for tokens, _ in runs)  # what plain GRPO samples in all its steps
            cells = (with_error([float(np.interp(share * budget, *each)) for each in runs]) for share in shares)
            print(f"| {task} | {variant} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
