"""Compare held-out accuracy on-policy, with gradient filtering, and on stale samples with importance weighting.

Finished runs are saved in the results file, so you can stop the command and start it again.
"""

import argparse
import gc
import json
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from statistics import mean
from typing import Any

from transformers import PrinterCallback

from benchmarks.learning.comparison.report import PLAIN, Results, Run, plot, table
from benchmarks.learning.comparison.tasks import TASKS, Task
from benchmarks.learning.comparison.trainers import LeaveOneOut, SuccessesOnly, Watched
from umbel import GRPOConfig

MEANS = ("samples/kept_ratio", "iw/ess", "iw/clamped_ratio", "lone_success", "sample/staleness_mean")
WEIGHTED = {"importance_weighted_advantages": True}
UNNORMALIZED = WEIGHTED | {"importance_weight_estimator": "unnormalized"}
WEIGHTINGS: dict[str, dict[str, Any]] = {
    PLAIN: {},
    "Lower rate": {"rate_factor": 0.7},  # A variant may differ from the plain one only in the size of its steps.
    "Weighted": WEIGHTED,
    "Leave-one-out": WEIGHTED | {"trainer": LeaveOneOut},
    "Token mean": WEIGHTED | {"importance_weight_level": "token_mean"},
    "Unclipped": {"epsilon": 1e9},  # This is the control for the authors' setting, which also removes the clip.
    "Unnormalized": UNNORMALIZED,
    "Unnormalized, unclipped": UNNORMALIZED | {"epsilon": 1e9},
}
FILTERING = {"gradient_filtering": True, "gradient_filtering_threshold": 0.6}
# For each setting, its options and those of its variants.
SETTINGS: dict[str, tuple[dict[str, Any], dict[str, dict[str, Any]]]] = {
    "on-policy": ({}, {PLAIN: {}, "Filtering": FILTERING}),
    "reused": ({"num_iterations": 4}, WEIGHTINGS | {"Successes only": WEIGHTED | {"trainer": SuccessesOnly}}),
    "large": ({"steps_per_generation": 8}, WEIGHTINGS),
    "asynchronous": ({"max_staleness": 4}, WEIGHTINGS),
}
VARIANTS = list(dict.fromkeys(name for _, variants in SETTINGS.values() for name in variants))


def run(task: Task, model: str, options: dict[str, Any], seed: int) -> Run:
    schedule = {"logging_steps": 1, "eval_strategy": "steps", "eval_on_start": True, "num_generations_eval": 4}
    options = task.settings | schedule | options | (task.when_reused if "num_iterations" in options else {})
    kind = options.pop("trainer", Watched)
    options["learning_rate"] *= options.pop("rate_factor", 1)
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(**options | {"output_dir": folder, "seed": seed, "disable_tqdm": True})
        trainer = kind(model, task.reward, config, task.train_rows, task.held_out_rows)
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    logs = trainer.state.log_history
    seen = {name: [log[name] for log in logs if name in log] for name in MEANS}
    return Run(
        steps=[log["step"] for log in logs if "eval_reward" in log],
        accuracies=[log["eval_reward"] for log in logs if "eval_reward" in log],
        seconds=sum(log.get("step_time", 0) for log in logs),
        means={name: mean(values) for name, values in seen.items() if values},
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", choices=TASKS, default="tiny", help="a run of 'demo' takes minutes, not seconds")
    parser.add_argument("--settings", choices=SETTINGS, nargs="+", default=list(SETTINGS))
    parser.add_argument("--variants", choices=VARIANTS, nargs="+", default=VARIANTS, help=f"{PLAIN!r} always runs")
    parser.add_argument("--steps", type=int, help="shortens each run, for a rehearsal with a results file of its own")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, help="overrides the task's learning rate")
    parser.add_argument("--folder", type=Path, default=Path("outputs"), help="where to write the results and the plot")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "With `num_iterations` above 1")  # this benchmark measures that case

    task = TASKS[options.task]
    rate = options.learning_rate or task.settings["learning_rate"]
    options.folder.mkdir(parents=True, exist_ok=True)
    name = f"comparison-{options.task}-{rate:g}" + (f"-{options.steps}-steps" if options.steps else "")
    model, path = task.model(options.folder), options.folder / f"{name}.json"
    if options.steps:
        short = {"max_steps": options.steps, "eval_steps": options.steps}
        task = replace(task, settings=task.settings | short, when_reused={})
    chosen = {
        setting: [variant for variant in SETTINGS[setting][1] if variant in (PLAIN, *options.variants)]
        for setting in options.settings
    }
    results: Results = json.loads(path.read_text()) if path.exists() else {}
    for seed in range(options.seeds):
        for setting in options.settings:
            shared, variants = SETTINGS[setting]
            for variant in chosen[setting]:
                if len(runs := results.setdefault(setting, {}).setdefault(variant, [])) == seed:
                    runs.append(run(task, model, shared | variants[variant] | {"learning_rate": rate}, seed))
                    path.write_text(json.dumps(results))
                    print(f"Seed {seed}, {setting}, {variant}: {runs[-1]['accuracies'][-1]:.2f}", flush=True)
                    gc.collect()  # a trainer holds its model in a reference cycle
    shown = {
        setting: {variant: results[setting][variant][: options.seeds] for variant in chosen[setting]}
        for setting in options.settings
    }
    print(table(shown))
    plot(shown, path.with_suffix(".png"))


if __name__ == "__main__":
    main()
