"""Compare the held-out accuracy on the demo's task at several values of `max_staleness`, over several seeds."""

import argparse
import tempfile
from statistics import mean

from examples.demo import MODEL, SETTINGS, coin_rows, correct
from umbel import GRPOConfig, GRPOTrainer


def accuracy(max_staleness: int, seed: int, steps: int) -> tuple[float, float]:
    """Train once, and return the held-out accuracy and the mean staleness of the training samples."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"output_dir": folder, "seed": seed, "max_staleness": max_staleness, "disable_tqdm": True}
        options |= {"max_steps": steps, "logging_steps": steps}
        trainer = GRPOTrainer(MODEL, correct, GRPOConfig(**SETTINGS | options), coin_rows(150, seed=0))
        trainer.train()
        staleness = trainer.state.log_history[0].get("sample/staleness_mean", 0.0)
        return trainer.evaluate(coin_rows(24, seed=1))["eval_reward"], staleness


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--bounds", type=int, nargs="+", default=[0, 2])
    parser.add_argument("--steps", type=int, default=SETTINGS["max_steps"])
    options = parser.parse_args()
    runs = {bound: [] for bound in options.bounds}
    for seed in range(options.seeds):
        for bound, results in runs.items():
            results.append(accuracy(bound, seed, options.steps))
            print(f"Seed {seed}, max_staleness {bound}: {results[-1][0]:.2f}", flush=True)
    print("\n| `max_staleness` | Mean staleness | Accuracy | Each seed |\n|---|---|---|---|")
    for bound, results in runs.items():
        scores, staleness = zip(*results, strict=True)
        print(f"| {bound} | {mean(staleness):.1f} | {mean(scores):.2f} | {', '.join(f'{s:.2f}' for s in scores)} |")


if __name__ == "__main__":
    main()
