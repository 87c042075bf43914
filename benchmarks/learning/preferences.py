"""Train KTO or DPO on generated reviews, and report its rewards on reviews with unseen subjects and adjectives."""

import argparse
import random
import tempfile

from umbel import DPOConfig, DPOTrainer, KTOConfig, KTOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GOOD = "wonderful great excellent delightful superb lovely brilliant amazing fantastic charming marvellous splendid"
BAD = "terrible awful dreadful horrible boring dull disappointing miserable lousy painful atrocious tedious"
SUBJECTS = "film book meal hotel concert game show album trip museum play cafe"
TRAINED, HELD_OUT = slice(8), slice(8, None)


def pairs(count: int, part: slice) -> list[dict]:
    """Return prompts with a favorable review as the chosen reply, and an unfavorable one as the rejected reply."""
    draw, rows = random.Random(0), []
    for _ in range(count):
        subject = draw.choice(SUBJECTS.split()[part])
        rows.append({"prompt": [{"role": "user", "content": f"What did you think of the {subject}?"}]})
        for column, adjectives in ("chosen", GOOD), ("rejected", BAD):
            review = f"The {subject} was {' and '.join(draw.sample(adjectives.split()[part], 2))}."
            rows[-1][column] = [{"role": "assistant", "content": review}]
    return rows


def labeled(count: int, part: slice) -> list[dict]:
    """Return unpaired reviews, of which every second one is favorable and desirable."""
    return [
        {"prompt": row["prompt"], "completion": row["chosen" if index % 2 else "rejected"], "label": bool(index % 2)}
        for index, row in enumerate(pairs(count, part))
    ]


# A step of either method trains on 16 reviews.
METHODS = {"kto": (KTOTrainer, KTOConfig, labeled, 16), "dpo": (DPOTrainer, DPOConfig, pairs, 8)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=METHODS)
    trainer_class, config_class, rows, batch_size = METHODS[parser.parse_args().method]
    with tempfile.TemporaryDirectory() as folder:
        config = config_class(
            folder,
            per_device_train_batch_size=batch_size,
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
        trainer = trainer_class(
            MODEL, args=config, train_dataset=rows(20 * batch_size, TRAINED), eval_dataset=rows(64, HELD_OUT)
        )
        trainer.train()
    logs = [log for log in trainer.state.log_history if "eval_loss" in log]
    print("\n| Step |", *(f"{log['step']} |" for log in logs))
    print("|---" * (len(logs) + 1) + "|")
    for name in filter(lambda name: name.startswith("eval_rewards/"), logs[0]):
        print(f"| `{name}` |", *(f"{log[name]:.2f} |" for log in logs))


if __name__ == "__main__":
    main()
