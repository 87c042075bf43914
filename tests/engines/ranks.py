"""Run under torchrun: vLLM with two training processes."""

import os
import signal
import sys
from pathlib import Path

import torch

from tests.engines.test_servers import After
from tests.support.conformance import engine_model
from tests.support.models import flat
from tests.support.training import assert_matches_oracle, logged, samples_of, train


def run(**options):
    """One group, split between the ranks."""
    options = {"use_vllm": True, "per_device_train_batch_size": 2, "max_steps": 3, "learning_rate": 0.01} | options
    trainer = train(model=engine_model(), top_k=20, **options)
    trainer.close()
    if trainer.accelerator.is_main_process:  # the samples that other ranks recorded are replaced by its own
        assert_matches_oracle(trainer)
    return {
        "world": trainer.accelerator.num_processes,
        "weights": flat(trainer.model.parameters()),
        "gap": max(logged(trainer, "sampling/sampling_logp_difference/max")),
        "samples": [[sample.completion.ids for sample in samples_of(groups)] for groups in trainer.rollouts],
    }


if __name__ == "__main__":
    folder, url, server_group = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    on_server = {"vllm_mode": "server", "vllm_server_base_url": url, "vllm_server_timeout": 10}
    results = {"colocated": run(), "tensor-parallel": run(vllm_tensor_parallel_size=2), "server": run(**on_server)}

    rank = torch.distributed.get_rank()
    stop = After(1, lambda: rank or os.killpg(server_group, signal.SIGKILL))
    try:
        run(extra={"callbacks": [stop]}, **on_server)
    except RuntimeError as error:
        results["failure"] = str(error)
    torch.save(results, folder / f"rank-{rank}.pt")
    torch.distributed.barrier()
