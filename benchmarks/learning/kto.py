"""Train KTO on generated reviews, and report the reward margin on reviews with unseen subjects and adjectives."""

import random
import tempfile

from umbel import KTOConfig, KTOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GOOD = "wonderful great excellent delightful superb lovely brilliant amazing fantastic charming marvellous splendid"
BAD = "terrible awful dreadful horrible boring dull disappointing miserable lousy painful atrocious tedious"
SUBJECTS = "film book meal hotel concert game show album trip museum play cafe"
TRAINED, HELD_OUT = slice(8), slice(8, None)


def reviews(count: int, part: slice) -> list[dict]:
    draw, rows = random.Random(0), []
    for number in range(count):
        subject, label = draw.choice(SUBJECTS.split()[part]), bool(number % 2)
        first, second = draw.sample((GOOD if label else BAD).split()[part], 2)
        prompt = [{"role": "user", "content": f"What did you think of the {subject}?"}]
        rows.append({"prompt": prompt, "completion": f"The {subject} was {first} and {second}.", "label": label})
    return rows


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        config = KTOConfig(
            folder,
            per_device_train_batch_size=16,
            per_device_eval_batch_size=64,
            learning_rate=1e-5,
            lr_scheduler_type="constant",
            max_steps=20,
            eval_strategy="steps",
            eval_steps=5,
            eval_on_start=True,
            save_strategy="no",
            gradient_checkpointing=False,
            disable_tqdm=True,
        )
        trainer = KTOTrainer(
            MODEL, args=config, train_dataset=reviews(320, TRAINED), eval_dataset=reviews(64, HELD_OUT)
        )
        seconds = trainer.train().metrics["train_runtime"]
    print(f"\n{seconds:.0f} seconds.\n\n| Step | Held-out margin | Desirable | Undesirable |\n|---|---|---|---|")
    for log in filter(lambda log: "eval_loss" in log, trainer.state.log_history):
        print(
            f"| {log['step']} |",
            *(f"{log[f'eval_rewards/{name}']:.2f} |" for name in ("margins", "chosen", "rejected")),
        )
