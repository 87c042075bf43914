"""The KTO cases. A step has two rows, so that both libraries form the same mismatched pairs."""

from pathlib import Path

from datasets import Dataset
from transformers import AutoModelForCausalLM

from tests.support.rows import closing_tokenizer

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


def build(library, folder: Path, plain: dict, case: dict):
    rows = [dict(zip(("prompt", "completion", "label"), row, strict=True)) for row in DATA[case.pop("data", "strings")]]
    names = ("llama", case.pop("reference", "llama"))
    model, reference = (AutoModelForCausalLM.from_pretrained(folder / name) for name in names)
    config = library.KTOConfig(per_device_train_batch_size=2, **plain, **case)
    return library.KTOTrainer(model, reference, config, None, Dataset.from_list(rows), None, closing_tokenizer())
