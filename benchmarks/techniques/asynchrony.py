"""Time Umbel with and without `max_staleness`, with a slow reward function and heavy-tailed completion lengths.

The reward function stands in for an LLM judge, and takes as long as a step without it. Each figure is the mean over a
whole run, so it includes filling the prefetch queue at the start.
"""

import argparse
import asyncio
import random
import tempfile
import time

import numpy as np
import torch
from transformers import AutoTokenizer

from benchmarks.speed.worker import has_bf16
from benchmarks.speed.workloads import turn
from umbel import GRPOConfig, GRPOTrainer

GROUP_SIZE, PROMPTS, MOST_TOKENS = 4, 4, 96
COUNTRIES = ["France", "Japan", "Italy", "Spain", "Egypt", "Germany", "Russia", "China", "Greece", "Peru"]


def rows(count: int) -> list[dict]:
    """Return prompts whose replies are mostly a few words long. One prompt in eight asks for a long list."""
    draw = random.Random(0)
    asked = (
        f"What is the capital of {draw.choice(COUNTRIES)}?"
        if number % 8
        else f"Go on counting to 100: {', '.join(map(str, range(1, draw.randint(5, 9))))},"
        for number in range(count)
    )
    return [{"prompt": [turn("system", "Answer."), turn("user", each)]} for each in asked]


def run(options: argparse.Namespace, steps: int, judge_seconds: float, **settings) -> dict:
    lengths, tokenizer = [], AutoTokenizer.from_pretrained(options.model)

    async def judge(completion_ids, **_):
        lengths.extend(map(len, completion_ids))
        await asyncio.sleep(judge_seconds)
        return [float(place % GROUP_SIZE) for place in range(len(completion_ids))]  # so that no sample is skipped

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            output_dir=folder,
            use_cpu=options.device == "cpu",
            model_init_kwargs={"dtype": torch.bfloat16 if has_bf16(options.device) else torch.float32},
            bf16=False,
            gradient_checkpointing=False,
            per_device_train_batch_size=GROUP_SIZE * PROMPTS,
            num_generations=GROUP_SIZE,
            max_completion_length=MOST_TOKENS,
            temperature=0.7,
            generation_kwargs={"eos_token_id": [tokenizer.eos_token_id, *tokenizer.encode(".")]},
            max_steps=steps,
            logging_steps=steps,
            shuffle_dataset=False,
            save_strategy="no",
            disable_tqdm=True,
            **settings,
        )
        trainer = GRPOTrainer(options.model, judge, config, rows(steps * PROMPTS))
        began = time.perf_counter()
        trainer.train()
    return trainer.state.log_history[0] | {"seconds": (time.perf_counter() - began) / steps, "lengths": lengths}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--max-staleness", type=int, default=2)
    options = parser.parse_args()

    judge_seconds = run(options, options.steps, 0.0)["seconds"]
    early = {"reward_batch_size": GROUP_SIZE}
    variants = {
        "Synchronous": {},
        f"`max_staleness={options.max_staleness}`": early | {"max_staleness": options.max_staleness},
    }
    results = {name: run(options, options.steps, judge_seconds, **each) for name, each in variants.items()}

    plain = results["Synchronous"]
    median, high = np.percentile(plain["lengths"], [50, 95])
    print(f"\nThe judge takes {judge_seconds:.1f} s. The median completion has {median:.0f} tokens, and one in twenty")
    print(f"{high:.0f} or more.\n")
    print("| | Step (s) | Sampling (s) | Waiting for rewards (s) | Training (s) | Tokens sampled | Speed |")
    print("|---|---|---|---|---|---|---|")
    for name, each in results.items():
        seconds = " | ".join(
            f"{each[key]:.1f}" for key in ("seconds", "time/sampling", "time/rewarding", "time/training")
        )
        print(f"| {name} | {seconds} | {sum(each['lengths']):,} | {plain['seconds'] / each['seconds']:.2f}× |")


if __name__ == "__main__":
    main()
