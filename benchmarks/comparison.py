"""Held-out accuracy against wall-clock time on the demo's task: on-policy, with filtering, and with reused rollouts.

Finished runs are kept in the results file, so the command can be stopped and started again.
"""

import argparse
import json
import multiprocessing
import tempfile
from pathlib import Path
from statistics import mean

import matplotlib.pyplot as plt

from examples.demo import MODEL, SETTINGS, coin_rows, correct
from umbel import GRPOConfig, GRPOTrainer

REUSED = {"num_iterations": 4, "max_steps": 24, "eval_steps": 8}  # its steps are cheaper, so it gets more
VARIANTS = {
    "On-policy": {},
    "With filtering": {"gradient_filtering": True, "gradient_filtering_threshold": 0.6},
    "Reused for 4 steps": REUSED,
    "Reused, importance-weighted": REUSED | {"importance_weighted_advantages": True},
}


def run(variant: str, seed: int) -> list[dict]:
    """A point for each evaluation. Its seconds are those of the training steps alone."""
    schedule = {"max_steps": 16, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 4}
    with tempfile.TemporaryDirectory() as folder:
        options = {
            "output_dir": folder,
            "seed": seed,
            "eval_on_start": not VARIANTS[variant],
            "num_generations_eval": 4,
        }
        config = GRPOConfig(**SETTINGS | schedule | options | VARIANTS[variant], disable_tqdm=True)
        trainer = GRPOTrainer(MODEL, correct, config, coin_rows(150, seed=0), coin_rows(24, seed=1))
        trainer.train()
    points, seconds, kept = [], 0.0, []
    for log in trainer.state.log_history:
        seconds += log.get("step_time", 0)
        kept += [log["samples/kept_ratio"]] if "step_time" in log else []
        if "eval_reward" in log:
            points.append(
                {"step": log["step"], "seconds": seconds, "accuracy": log["eval_reward"], "kept": mean(kept or [1])}
            )
    return points


def report(results: dict[str, dict[str, list[dict]]], plot: Path) -> None:
    _, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    print("| | Steps | Seconds | Share trained on | Final accuracy | Each seed |\n|---|---|---|---|---|---|")
    for number, (variant, by_seed) in enumerate(results.items()):
        runs = list(by_seed.values())
        for points in runs:
            axes.plot(
                *zip(*((p["seconds"], p["accuracy"]) for p in points), strict=True), f"C{number}", alpha=0.25, lw=1
            )
        means = {key: [mean(p[key] for p in points) for points in zip(*runs, strict=True)] for key in runs[0][0]}
        axes.plot(means["seconds"], means["accuracy"], f"C{number}o-", lw=2, label=variant)
        each = ", ".join(f"{points[-1]['accuracy']:.2f}" for points in runs)
        step, seconds, kept, accuracy = (means[key][-1] for key in ("step", "seconds", "kept", "accuracy"))
        print(f"| {variant} | {step} | {seconds:.0f} | {kept:.2f} | {accuracy:.2f} | {each} |")
    axes.set(xlabel="Seconds of training, sampling included", ylabel="Held-out accuracy", ylim=(0, 1))
    axes.set_title("Means over seeds, with single seeds in the background", fontsize=10)
    axes.legend(frameon=False)
    plt.savefig(plot, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--results", type=Path, default=Path("outputs/comparison.json"))
    parser.add_argument("--plot", type=Path, default=Path("outputs/comparison.png"))
    options = parser.parse_args()

    options.results.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(options.results.read_text()) if options.results.exists() else {}
    for seed in range(options.seeds):
        for variant in VARIANTS:
            if str(seed) not in results.setdefault(variant, {}):
                with multiprocessing.get_context("spawn").Pool(1) as fresh_process:
                    points = fresh_process.apply(run, (variant, seed))
                start = results["On-policy"].get(str(seed), [])[:1]  # all variants begin from the same model
                results[variant][str(seed)] = start + points
                options.results.write_text(json.dumps(results))
    report(results, options.plot)


if __name__ == "__main__":
    main()
