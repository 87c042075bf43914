"""Measure a large rollout's overhead: the host memory that holds it, and the time to plan and lay out its packs."""

import argparse
import ctypes
import gc
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import numpy as np
import psutil
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, TrainerCallback

from benchmarks.common.sides import Side, add_side_options, sides_of
from umbel import Completion, GRPOConfig, GRPOTrainer, Sample

GROUP, BATCH, TOKENIZER = 8, 8, "HuggingFaceTB/SmolLM2-135M-Instruct"


class ReachedModelError(Exception):
    pass


def resident_bytes() -> int:
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


class WithoutModel(GRPOTrainer):
    """A trainer that invents random completions, and stops each pack just before the model's forward pass.

    Timing starts when the rewards are computed.
    """

    length, began, held = 0, 0.0, None

    def generate(self, prompts):
        def made_up(prompt):
            draw = np.random.default_rng(prompt.seed)
            ids, logprobs = draw.integers(1000, 49000, self.length), -draw.random(self.length, dtype=np.float32)
            return Sample(prompt, Completion(tuple(ids.tolist()), True, tuple(logprobs.tolist())))

        return list(map(made_up, prompts))

    def compute_rewards(self, samples):
        self.began = time.perf_counter()
        return torch.tensor([sample.prompt.seed % 1000 / 1000 for sample in samples])

    def compute_loss(self, model, inputs, *_, **__):
        def stop(*_):
            raise ReachedModelError

        if self.held is None:
            paused, self.held = time.perf_counter(), resident_bytes()
            self.began += time.perf_counter() - paused
        with self.model.register_forward_pre_hook(stop), suppress(ReachedModelError):
            super().compute_loss(self.model, inputs)
        return torch.zeros((), requires_grad=True)


class Finish(TrainerCallback):
    def on_pre_optimizer_step(self, *_, **__):
        self.time = time.perf_counter()


def measure(completions: int, length: int) -> dict:
    torch.set_num_threads(1)
    tokenizer, ranks = AutoTokenizer.from_pretrained(TOKENIZER), int(os.environ["WORLD_SIZE"])
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=2 * length + 512, **sizes))
    rows = [{"prompt": f"Problem {number}. " + "Think it through. " * 50} for number in range(completions // GROUP)]
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            use_cpu=True,
            bf16=False,
            max_steps=1,
            save_strategy="no",
            num_generations=GROUP,
            max_completion_length=length,
            per_device_train_batch_size=BATCH,
            gradient_accumulation_steps=completions // BATCH // ranks,
        )
        trainer = WithoutModel(model, None, config, rows, processing_class=tokenizer, callbacks=[finish := Finish()])
        trainer.length = 1
        trainer.train()  # so that nothing is loaded or allocated for the first time below
        trainer.length, trainer.held, before = length, None, resident_bytes()
        trainer.train()
    return {"seconds": finish.time - trainer.began, "bytes": trainer.held - before}


def launch(side: Side, ranks: int, job: list[int]) -> list[dict]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", str(ranks), *address]
    output = subprocess.check_output(
        [*command, "-m", "benchmarks.overhead.rollout", "--job", *map(str, job)],
        cwd=side.folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        stderr=subprocess.DEVNULL,
        text=True,
    )
    return [json.loads(part.splitlines()[0]) for part in output.split("\nRESULT ")[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_side_options(parser)
    parser.add_argument("--size", nargs=2, type=int, default=[1024, 8192], metavar=("COMPLETIONS", "TOKENS"))
    parser.add_argument("--job", nargs=2, type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        os.write(1, f"\nRESULT {json.dumps(measure(*options.job))}\n".encode())
        return
    print(
        "| | Ranks | Held on each rank (MB) | Bytes for each token | Planning and layout (s) |\n|---|---|---|---|---|"
    )
    with sides_of(options) as sides:
        for side, ranks in ((side, ranks) for side in sides for ranks in (1, 2)):
            results = launch(side, ranks, options.size)
            held, seconds = (max(result[key] for result in results) for key in ("bytes", "seconds"))
            per_token = held / np.prod(options.size)
            print(f"| {side.name} | {ranks} | {held / 1e6:.0f} | {per_token:.1f} | {seconds:.2f} |", flush=True)


if __name__ == "__main__":
    main()
