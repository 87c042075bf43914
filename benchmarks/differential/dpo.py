"""The DPO cases. Each step has all the pairs, so their order does not matter."""

from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from tests.support.rows import closing_tokenizer

TRIPLES = [
    ("say ox:", " heron", " wolverine"),
    ("say tortoise:", " sloth or pony", " i"),
    ("say yak:", " moth", " kiwi"),
    ("say i:", " trout", " owl"),
]
TOOLS = '[{"type": "function", "function": {"name": "wolverine"}}]'


def turn(role: str, content: str) -> list[dict]:
    return [{"role": role, "content": content}]


STRINGS = [{"prompt": prompt, "chosen": chosen, "rejected": rejected} for prompt, chosen, rejected in TRIPLES]
CHATS = [
    {"prompt": turn("user", p), "chosen": turn("assistant", c), "rejected": turn("assistant", r)} for p, c, r in TRIPLES
]
DATA = {
    "strings": STRINGS,
    "chats": CHATS,
    "tools": [row | {"tools": TOOLS} for row in CHATS],
    "template options": [row | {"chat_template_kwargs": {"tools": [{"function": {"name": "ox"}}]}} for row in CHATS],
    **{
        f"{name} without a prompt": [
            {side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows
        ]
        for name, rows in (("strings", STRINGS), ("chats", CHATS))
    },
}
OF_GAPS = ("sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "udpo", "discopop", "sft")
OF_SIDES = ("nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down", "aot", "aot_unpaired")
MPO = {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.0]}
CASES = [
    *({"data": name} for name in DATA),
    *({"loss_type": [name], "reference": "near"} for name in (*OF_GAPS, *OF_SIDES)),
    *(
        {"loss_type": [name], "label_smoothing": share, "reference": "near"}
        for name, share in (("exo_pair", 1e-3), ("robust", 0.1), ("udpo", 0.1), ("udpo", 4 / 9), ("aot", 0.2))
    ),
    {"loss_type": ["aot_unpaired", "sigmoid"], "label_smoothing": 0.2, "reference": "near"},
    {"loss_type": ["discopop"], "discopop_tau": 0.5, "reference": "near"},
    MPO,
    *({"f_divergence_type": name} for name in ("forward_kl", "js_divergence", "alpha_divergence")),
    {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.8, "loss_type": ["ipo", "sigmoid_norm"]},
    {
        "f_divergence_type": "js_divergence",
        "loss_type": ["hinge", "robust", "udpo", "discopop"],
        "label_smoothing": 0.1,
    },
    {"ld_alpha": 0.0},
    {"ld_alpha": 0.3, "loss_type": ["ipo", "aot", "sft"], "reference": "near"},
    {"ld_alpha": 0.3, "precompute_ref_log_probs": True, "reference": "near"},
    {"use_weighting": True},
    MPO | {"use_weighting": True, "ld_alpha": 0.5},
    {"max_length": 15},
    {"max_length": 12},
    {"max_length": 9, "truncation_mode": "keep_end", "loss_type": ["sigmoid", "sft"]},
    {"max_length": 16, "truncation_mode": "keep_end", "loss_type": ["ipo"]},
    {"reference": "other", "beta": 0.02},
    {"reference": "other", "beta": 0.02, "precompute_ref_log_probs": True},
    {"sync_ref_model": True, "ref_model_sync_steps": 1},
    {"adapter": True},
    {"model": "mixtral"},
    {"model": "mixtral", "router_aux_loss_coef": 0.5},
]


def build(library, folder: Path, plain: dict, case: dict):
    rows, tokenizer = DATA[case.pop("data", "strings")], closing_tokenizer()
    tokenizer.chat_template = (
        "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}" + tokenizer.chat_template
    )
    name, reference = case.pop("model", "llama"), case.pop("reference", None)
    model = AutoModelForCausalLM.from_pretrained(folder / name)
    ref_model = AutoModelForCausalLM.from_pretrained(folder / ("other" if reference == "other" else name))
    if reference == "near":  # so that the first step's log-ratios are neither all 0 nor very large
        with torch.no_grad():
            ref_model.get_output_embeddings().weight.mul_(0.5)
    adapter = LoraConfig(target_modules=["q_proj", "v_proj"]) if case.pop("adapter", False) else None
    config = library.DPOConfig(per_device_train_batch_size=len(rows), **plain | {"learning_rate": 0.003} | case)
    inputs = model, None if adapter else ref_model, config, None, Dataset.from_list(rows), None, tokenizer
    trainer = library.DPOTrainer(*inputs, peft_config=adapter)
    torch.manual_seed(0)
    for weight in (each for name, each in trainer.model.named_parameters() if "lora_A" in name):
        torch.nn.init.normal_(weight)  # otherwise each library would initialize it differently
    return trainer
