"""DASH (arXiv 2505.17218) on GSM8K: sample a large batch at once, and drop the completions that teach little.

    accelerate launch examples/dash.py --model Qwen/Qwen2.5-0.5B-Instruct
    python examples/dash.py --dataset my_rows.jsonl --max_steps 8

A file has one JSON object on each line, with a `question` and an `answer` that ends in a number. Every field of
`GRPOConfig` is a flag too.
"""

import re
from dataclasses import dataclass

from datasets import Dataset, load_dataset
from transformers import HfArgumentParser

from umbel import GRPOConfig, GRPOTrainer

DASH = {
    "output_dir": "outputs/dash",
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 4,
    "generation_batch_size": 512,  # many steps' worth, since sampling is cheapest in bulk
    "importance_weighted_advantages": True,  # keeps the baseline right through those steps
    "gradient_filtering": True,
    "gradient_filtering_threshold": 0.1,
    "scale_rewards": "none",  # so that the threshold is in units of reward
    "max_completion_length": 256,
}


@dataclass
class Sources:
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    dataset: str = "openai/gsm8k"


def last_number(text: str) -> float | None:
    numbers = re.findall(r"(?:(?<![\d)])-)?\d+(?:,\d{3})*(?:\.\d+)?", text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def correct(completions, answer, **_):
    return [
        float(last_number(reply[0]["content"]) == number) for reply, number in zip(completions, answer, strict=True)
    ]


def to_row(row: dict, index: int) -> dict:
    answer = last_number(str(row.get("answer")))
    if not row.get("question") or answer is None:
        raise ValueError(f"Row {index} needs a `question`, and an `answer` that ends in a number. It is {row!r:.200}.")
    request = f"{row['question']}\nThink step by step, and end with the final number."
    return {"prompt": [{"role": "user", "content": request}], "answer": answer}


def load_rows(source: str) -> list[dict]:
    is_file = source.endswith((".jsonl", ".json"))
    rows = Dataset.from_json(source) if is_file else load_dataset(source, "main", split="train")
    return [to_row(row, index) for index, row in enumerate(rows)]


def main(arguments: list[str] | None = None) -> GRPOTrainer:
    parser = HfArgumentParser([Sources, GRPOConfig], description=__doc__)
    parser.set_defaults(**DASH)
    sources, config = parser.parse_args_into_dataclasses(arguments)
    trainer = GRPOTrainer(sources.model, correct, config, load_rows(sources.dataset))
    trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main()
