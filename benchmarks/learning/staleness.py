"""Compare the held-out accuracy on the demo's task with fresh samples, and with stale ones under two losses."""

import argparse
import tempfile
from statistics import mean

from benchmarks.learning.comparison.report import with_error
from examples.demo import MODEL, SETTINGS, coin_rows, correct
from umbel import AsyncGRPOConfig, AsyncGRPOTrainer, GRPOConfig, GRPOTrainer

VARIANTS = {
    "Synchronous": (GRPOTrainer, GRPOConfig, {}),
    "Stale, clipped": (GRPOTrainer, GRPOConfig, {"max_staleness": 2}),
    "Stale, score centering": (AsyncGRPOTrainer, AsyncGRPOConfig, {"max_staleness": 2, "use_vllm": False}),
}


def train(variant: str, seed: int, steps: int) -> tuple[dict[int, float], float]:
    """Train once, and return the held-out accuracy by step and the mean staleness of the training samples."""
    trainer_class, config_class, options = VARIANTS[variant]
    schedule = {"max_steps": steps, "logging_steps": steps, "eval_strategy": "steps", "eval_steps": 5}
    with tempfile.TemporaryDirectory() as folder:
        config = config_class(**SETTINGS | options | schedule | {"output_dir": folder}, seed=seed, disable_tqdm=True)
        trainer = trainer_class(MODEL, correct, config, coin_rows(150, seed=0), eval_dataset=coin_rows(24, seed=1))
        trainer.train()
    logs = trainer.state.log_history
    staleness = max(log.get("sample/staleness_mean", 0.0) for log in logs)
    return {log["step"]: log["eval_reward"] for log in logs if "eval_reward" in log}, staleness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=30)
    options = parser.parse_args()
    runs: dict[str, list] = {variant: [] for variant in VARIANTS}
    for seed in options.seeds:
        for variant, results in runs.items():
            results.append(train(variant, seed, options.steps))
            print(f"Seed {seed}, {variant}: {results[-1]}", flush=True)
    steps = list(runs["Synchronous"][0][0])
    print("\n| Variant | Mean staleness |", *(f"Step {step} |" for step in steps))
    print("|---" * (len(steps) + 2) + "|")
    for variant, results in runs.items():
        curves, staleness = zip(*results, strict=True)
        cells = (f"{with_error([curve[step] for curve in curves])} |" for step in steps)
        print(f"| {variant} | {mean(staleness):.1f} |", *cells)


if __name__ == "__main__":
    main()
