"""A script for torchrun that trains with compiled layers under one distributed backend."""

import sys
from pathlib import Path

import torch
from torch._dynamo.utils import counters

from tests.engines.parallel import engine_options, weights
from tests.support.models import tiny_model
from tests.support.training import make_trainer


def run(processes, **options):
    trainer = make_trainer(
        model=tiny_model(num_hidden_layers=6, initializer_range=0.1),
        per_device_train_batch_size=12 // processes,
        gradient_checkpointing=True,
        max_tokens_per_microbatch=30,
        max_steps=2,
        **options,
    )
    start, before = weights(trainer.model), counters["stats"]["unique_graphs"]
    trainer.train()
    return {
        "update": weights(trainer.model) - start,
        "is_compiled": bool(trainer.fast_paths["compiled_layers"]),
        "graphs": counters["stats"]["unique_graphs"] - before,
    }


if __name__ == "__main__":
    result = run(2, torch_compile_backend="aot_eager", **engine_options(sys.argv[2]))
    torch.save(result, Path(sys.argv[1]) / f"rank-{torch.distributed.get_rank()}.pt")
    torch.distributed.barrier()
