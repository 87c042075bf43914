"""Run under torchrun: text alone trains a checkpoint that has a vision tower."""

import os
import sys
from pathlib import Path

import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

from benchmarks.common.distributed import engine_options
from tests.engines.parallel import forget_engine, keep_no_start
from tests.engines.weights import weights
from tests.support.training import make_trainer
from umbel.modeling import sharding

CASES = {
    "full": {"beta": 0.2, "gradient_checkpointing": True},
    "frozen": {"freeze_vision_tower": True},
    "lora": {"beta": 0.2, "freeze_vision_tower": True, "adapter": {"target_modules": "all-linear", "r": 1}},
    "dora": {"adapter": {"target_modules": ["q_proj"], "use_dora": True}},  # it starts from the weights' values
    "whole-layer": {"adapter": {"target_modules": ["q_proj"], "modules_to_save": ["down_proj"]}},
    "named-reference": {"beta": 0.2, "names_reference": True},
}


def build(source, processes, adapter=None, names_reference=False, loads_text=False, **options):
    forget_engine()
    extra = {"peft_config": adapter and LoraConfig(**adapter), "ref_model": source if names_reference else None}
    model = AutoModelForCausalLM.from_pretrained(source) if loads_text else source
    shape = {"per_device_train_batch_size": 8 // processes, "max_steps": 2, "learning_rate": 0.01}
    return make_trainer(model=model, extra=extra, **shape | options)


def run(source, processes, folder, **options):
    trainer = build(source, processes, output_dir=folder, **options)
    start = weights(trainer.model)
    trainer.train()
    trainer.save_model()
    return weights(trainer.model) - start


def resumed_from_text(source, folder, **options):
    """The language model's trained weights after a run of the text class, and after its resume by name."""

    def trained(trainer):
        tensors = sharding.named_tensors(trainer.model).values()
        return torch.cat([sharding.whole(each).flatten() for each in tensors if each.requires_grad])

    moving = {"beta": 0.2, "sync_ref_model": True, "ref_model_sync_steps": 1}
    options |= moving | {"optim": "adamw_torch", "adam_epsilon": 1e-3, "output_dir": folder}
    unbroken = build(source, 2, loads_text=True, save_strategy="steps", save_steps=1, **options)
    start = trained(unbroken)
    unbroken.train()
    torch.distributed.barrier()
    again = build(source, 2, **options)
    again.train(folder / "checkpoint-1")
    return trained(again) - start, trained(unbroken) - start


if __name__ == "__main__":
    folder, source, engine = Path(sys.argv[1]), sys.argv[2], engine_options(sys.argv[3])
    keep_no_start()
    results = {name: run(source, 2, folder / name, **engine, **options) for name, options in CASES.items()}
    results["resumed"] = [
        resumed_from_text(source, folder / "text", **engine),
        resumed_from_text(source, folder / "text-lora", adapter={"target_modules": "all-linear", "r": 1}, **engine),
    ]
    if "fsdp" in engine:
        os.environ["ACCELERATE_USE_FSDP"] = (
            "true"  # as `accelerate launch` does. Only then does transformers heed them.
        )
        engine["fsdp_config"] |= {"cpu_ram_efficient_loading": True, "activation_checkpointing": True}
        results["thrifty"] = run(source, 2, folder / "thrifty", **engine, **CASES["named-reference"])
    torch.save(results, folder / f"rank-{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()
