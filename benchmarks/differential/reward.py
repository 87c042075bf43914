"""The reward model cases. Each step has all the pairs, so their order does not matter."""

from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForSequenceClassification

from benchmarks.differential import dpo
from tests.support.models import EOS
from tests.support.rows import closing_tokenizer

DATA = dpo.DATA | {
    "margins": [row | {"margin": number / 2} for number, row in enumerate(dpo.STRINGS)],
    "nothing in common": [{"chosen": chosen[1:], "rejected": rejected} for _, chosen, rejected in dpo.TRIPLES],
    "own EOS": [row | {"chosen": row["chosen"] + "</s>"} for row in dpo.STRINGS],
}
CASES = [
    *({"data": name} for name in DATA),
    {"center_rewards_coefficient": 0.1},
    {"data": "margins", "center_rewards_coefficient": 0.01},
    {"max_length": 15},
    {"eos_token": "<s>"},
    {"pads_with_eos": True},
    {"pads_with_eos": True, "data": "chats"},
    {"gradient_accumulation_steps": 2},
    {"adapter": True},
    {"model": "mixtral"},
]


def build(library, folder: Path, plain: dict, case: dict):
    rows, tokenizer = DATA[case.pop("data", "strings")], closing_tokenizer()
    tokenizer.chat_template = (
        "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}" + tokenizer.chat_template
    )
    model = AutoModelForSequenceClassification.from_pretrained(folder / case.pop("model", "llama"), num_labels=1)
    torch.manual_seed(0)
    torch.nn.init.normal_(model.score.weight, std=0.2)
    if case.pop("pads_with_eos", False):
        model.config.pad_token_id = tokenizer.pad_token_id = EOS
    adapter = (
        LoraConfig(target_modules=["q_proj", "v_proj"], task_type="SEQ_CLS") if case.pop("adapter", False) else None
    )
    batch_size = len(rows) // case.get("gradient_accumulation_steps", 1)
    config = library.RewardConfig(per_device_train_batch_size=batch_size, **plain | {"learning_rate": 0.003} | case)
    trainer = library.RewardTrainer(model, config, None, Dataset.from_list(rows), None, tokenizer, peft_config=adapter)
    torch.manual_seed(0)
    for weight in (each for name, each in trainer.model.named_parameters() if "lora_A" in name):
        torch.nn.init.normal_(weight)  # otherwise each library would initialize it differently
    return trainer
