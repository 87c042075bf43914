"""The distillation cases, which train on scripted rollouts."""

from pathlib import Path

from datasets import Dataset
from transformers import AutoModelForCausalLM

from benchmarks.differential.rloo import PROMPTS, SCRIPTED, scripted

CASES = [
    *({"beta": beta} for beta in (1.0, 0.0, 0.5, 0.1)),
    *({"beta": beta, "temperature": 1.6} for beta in (1.0, 0.0, 0.8)),
    {"beta": 0.5, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 4},
    {"beta": 0.5, "gradient_checkpointing": True},
    {"beta": 0.5, "model": "mixtral"},
    {"beta": 0.3, "teachers": ["other", "mixtral"]},
]


def build(library, folder: Path, plain: dict, case: dict):
    def load(name):
        return AutoModelForCausalLM.from_pretrained(folder / name)

    model, names = load(case.pop("model", "llama")), case.pop("teachers", None)
    teacher, columns = load("other"), {"prompt": PROMPTS}
    if names:
        teacher = {name: load(name) for name in names}
        columns["teacher_id"] = [names[number % 3 > 0] for number in range(len(PROMPTS))]
    config = library.DistillationConfig(**plain | SCRIPTED | case)
    return library.DistillationTrainer(model, teacher, config, Dataset.from_dict(columns), **scripted(library, model))
