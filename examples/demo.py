"""Teach SmolLM2-135M-Instruct to read a number from a short story. This takes a few minutes on a laptop.

python examples/demo.py
"""

import random
import re

from umbel import GRPOConfig, GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
END_OF_TURN = 2  # the id of this model's <|im_end|>
NAMES = ["Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Iris", "Jack", "Kate", "Leo"]
SETTINGS = {
    "output_dir": "outputs/demo",
    "per_device_train_batch_size": 48,  # 6 prompts × 8 completions
    "per_device_eval_batch_size": 96,
    "max_completion_length": 12,
    "learning_rate": 1e-5,
    "lr_scheduler_type": "constant",
    "max_steps": 25,
    "logging_steps": 25,
    "save_strategy": "no",
    "gradient_checkpointing": False,
}


def coin_rows(count: int, seed: int) -> list[dict]:
    draw = random.Random(seed)
    rows = []
    for _ in range(count):
        coins = dict(zip(draw.sample(NAMES, 4), draw.sample(range(10, 100), 4), strict=True))
        asked = draw.choice(list(coins))
        story = " ".join(f"{name} has {number} coins." for name, number in coins.items())
        question = f"{story} How many coins does {asked} have? Reply with the number only."
        messages = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": question}]
        rows.append({"prompt": messages, "answer": str(coins[asked])})
    return rows


def correct(completions, completion_ids, answer, **_):
    """Return 1 for each reply that ends its turn and whose last number is the answer, and 0 otherwise."""
    return [
        float(ids[-1] == END_OF_TURN and re.findall(r"\d+", completion[0]["content"])[-1:] == [expected])
        for completion, ids, expected in zip(completions, completion_ids, answer, strict=True)
    ]


def run_demo(trainer_class: type[GRPOTrainer] = GRPOTrainer, **settings) -> None:
    config = GRPOConfig(**SETTINGS | settings)

    def show_replies(evaluation):
        print()
        for group in evaluation.groups[:3]:
            row = group.samples[0].prompt.row
            replies = [trainer.processing_class.decode(sample.completion.ids) for sample in group.samples[:3]]
            print(f"  {row['prompt'][-1]['content']}\n    answer {row['answer']}, replies {replies!r}")
        return {}

    trainer = trainer_class(
        MODEL,
        correct,
        config,
        train_dataset=coin_rows(150, seed=0),
        eval_dataset=coin_rows(24, seed=1),
        compute_metrics=show_replies,
    )
    before = trainer.evaluate()["eval_reward"]
    print(f"\nHeld-out accuracy before training: {before:.2f}\n")
    trainer.train()
    after = trainer.evaluate()["eval_reward"]
    trainer.save_model()
    print(f"\nHeld-out accuracy: {before:.2f} before, {after:.2f} after. The model is in {config.output_dir}.")


if __name__ == "__main__":
    run_demo()
