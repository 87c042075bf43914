"""Distill SmolLM2-360M-Instruct into SmolLM2-135M-Instruct, with MiniLLM's defaults or the paper's settings."""

import argparse
import random
import tempfile
import time
from pathlib import Path

import matplotlib.pyplot as plt

from benchmarks.speed.workloads import several_problems, turn
from umbel import MiniLLMConfig, MiniLLMTrainer

STUDENT, TEACHER = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
VARIANTS = {"default": {}, "paper": {"gamma": 1.0, "teacher_mixed_alpha": 0.2}}
CURVES = {
    "eval_minillm/reverse_kl": "Reverse KL (nats per token)",
    "eval_completions/mean_length": "Length (tokens)",
    "eval_entropy": "Entropy (nats per token)",
}


def prompts(count: int, seed: int) -> list[dict]:
    draw = random.Random(seed)
    return [{"prompt": [turn("user", several_problems(draw)[0])]} for _ in range(count)]


def distill(steps: int, **settings) -> list[dict]:
    held_out = prompts(32, seed=1)
    rows = [row for row in prompts(8 * steps + 32, seed=0) if row not in held_out]
    with tempfile.TemporaryDirectory() as folder:
        config = MiniLLMConfig(
            folder,
            per_device_train_batch_size=8,
            per_device_eval_batch_size=32,
            num_generations=1,
            max_completion_length=64,
            learning_rate=3e-5,
            max_steps=steps,
            eval_strategy="steps",
            eval_steps=steps // 4,
            eval_on_start=True,
            save_strategy="no",
            gradient_checkpointing=False,
            **settings,
        )
        trainer = MiniLLMTrainer(STUDENT, TEACHER, args=config, train_dataset=rows, eval_dataset=held_out)
        trainer.train()
    return [log for log in trainer.state.log_history if "eval_loss" in log]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--variants", choices=VARIANTS, nargs="+", default=["default"])
    parser.add_argument("--plot", type=Path, default=Path("minillm.png"))
    options = parser.parse_args()

    figure, panels = plt.subplots(1, len(CURVES), figsize=(10, 3), layout="constrained")
    for name in options.variants:
        began, logs = time.perf_counter(), distill(options.steps, **VARIANTS[name])
        print(f"\n{name}: {time.perf_counter() - began:.0f} seconds")
        for panel, (key, title) in zip(panels, CURVES.items(), strict=True):
            print(f"{title}:", *(f"{log[key]:.3f}" for log in logs), flush=True)
            panel.plot([log["step"] for log in logs], [log[key] for log in logs], marker="o", label=name)
    for panel, title in zip(panels, CURVES.values(), strict=True):
        panel.set(title=title, xlabel="Step", ylim=(0, panel.get_ylim()[1] * 1.1))
        panel.locator_params("x", integer=True)
    panels[0].legend()
    figure.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
