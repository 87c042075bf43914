"""KTO's cases of `benchmarks.differential`: steps of two rows, where both pair the rows alike."""

from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM

from tests.support.models import flat, tiny_tokenizer

ASK = [{"role": "user", "content": "say ox"}]
DATA = {
    "strings": [("say ox:", " heron", True), ("say wolverine:", " moth", False)],
    "one class": [("say ox:", " heron", True), ("say wolverine:", " moth", True)],
    "chat": [
        (ASK, [{"role": "assistant", "content": "yak"}], True),
        (ASK, [{"role": "assistant", "content": "i"}], False),
    ],
}
CASES = [
    *({"data": name} for name in DATA),
    {"loss_type": "apo_zero_unpaired"},
    {"desirable_weight": 2.0, "undesirable_weight": 0.5, "beta": 0.3},
    {"reference": "other", "beta": 0.05},
    {"reference": "other", "beta": 0.05, "precompute_ref_log_probs": True},
    {"sync_ref_model": True, "ref_model_sync_steps": 1},
]


def train_all(library, folder: Path, first_number: int) -> dict:
    results = {}
    for number, case in enumerate(CASES, start=first_number):
        options = dict(case)
        rows = [
            dict(zip(("prompt", "completion", "label"), row, strict=True))
            for row in DATA[options.pop("data", "strings")]
        ]
        model, reference = (
            AutoModelForCausalLM.from_pretrained(folder / name) for name in ("llama", options.pop("reference", "llama"))
        )
        start = flat(model.parameters())
        plain = {"use_cpu": True, "bf16": False, "optim": "sgd", "max_grad_norm": 0.0, "lr_scheduler_type": "constant"}
        steps = {"per_device_train_batch_size": 2, "max_steps": 3, "logging_steps": 1, "learning_rate": 0.03}
        config = library.KTOConfig(str(folder / "run"), save_strategy="no", **plain, **steps, **options)
        trainer = library.KTOTrainer(model, reference, config, None, Dataset.from_list(rows), None, tiny_tokenizer())
        trainer.train()
        results[f"{number}/update"] = flat(model.parameters()) - start
        logs = trainer.state.log_history[:-1]
        for name in filter(
            lambda name: name in ("loss", "kl", "entropy") or name.startswith(("rewards/", "log")), logs[0]
        ):
            results[f"{number}/{name}"] = torch.tensor([log[name] for log in logs], dtype=torch.float64)
    return results
