"""Measure the peak memory of each of two ranks while a model is loaded by name under FSDP2 and ZeRO-3."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback

from benchmarks.common.distributed import engine_options
from benchmarks.common.sides import JobError, Side, add_side_options, sides_of
from umbel import GRPOConfig, GRPOTrainer

ENGINES = {"fsdp2": "FSDP2", "zero3": "ZeRO-3"}
CASES = {"policy": "Policy", "reference": "Policy and reference", "lora": "LoRA, with its reference"}
# Return freed tensors to the system at once, so that the count behaves like a GPU's allocated memory.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": "131072"}


class BegunError(Exception):
    pass


class StopAtFirstStep(TrainerCallback):
    def on_train_begin(self, *_, **__):
        raise BegunError


class Peak:
    """The peak growth of this process's private memory. Memory-mapped files, which ranks share, do not count."""

    def __init__(self) -> None:
        self._start, self.bytes = self._read(), 0
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            self.bytes = max(self.bytes, self._read() - self._start)
            time.sleep(0.002)

    @staticmethod
    def _read() -> int:
        return int(Path("/proc/self/status").read_text().partition("RssAnon:")[2].split()[0]) * 1024


def store_model(folder: Path, layers: int, width: int) -> int:
    """Save a random model in bf16, like a published checkpoint. Return its size in bytes in fp32, as it trains."""
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 64}
    config = LlamaConfig(
        vocab_size=4096, hidden_size=width, intermediate_size=3 * width, num_hidden_layers=layers, **heads
    )
    model = LlamaForCausalLM(config).bfloat16()
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2, "word": 3}, "word"))
    for part in (model, PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")):
        part.save_pretrained(folder)
    return model.num_parameters() * 4


def measure(source: str, engine: str, case: str) -> dict:
    options = engine_options(engine)
    with tempfile.TemporaryDirectory() as folder:
        beta = 0.0 if case == "policy" else 0.1
        config = GRPOConfig(folder, use_cpu=True, bf16=False, optim="sgd", max_steps=1, beta=beta, **options)
        adapter = LoraConfig(target_modules="all-linear") if case == "lora" else None
        rows, peak = [{"prompt": "word"}] * 4, Peak()
        trainer = GRPOTrainer(source, lambda prompts: [0.0] * len(prompts), config, rows, peft_config=adapter)
        built = peak.bytes
        trainer.add_callback(StopAtFirstStep)
        with suppress(BegunError):
            trainer.train()
    paths = getattr(trainer, "fast_paths", {})  # an older Umbel may lack this attribute
    return {"built": built, "begun": peak.bytes, "paths": [name for name, is_on in paths.items() if is_on]}


def launch(side: Side, source: Path, engine: str, case: str) -> list[dict]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    done = subprocess.run(
        [*command, "-m", "benchmarks.overhead.startup", "--job", str(source), engine, case],
        cwd=side.folder,
        env=os.environ | ALLOCATOR | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise JobError(f"{side.name} failed with status {done.returncode}:\n{done.stderr[-6000:]}")
    return [json.loads(part.splitlines()[0]) for part in done.stdout.split("\nRESULT ")[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_side_options(parser)
    parser.add_argument("--size", nargs=2, type=int, default=[28, 1024], metavar=("LAYERS", "WIDTH"))
    parser.add_argument("--job", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        os.write(1, f"\nRESULT {json.dumps(measure(*options.job))}\n".encode())
        torch.distributed.barrier()
        return
    with sides_of(options) as sides, tempfile.TemporaryDirectory() as folder:
        print(f"The model takes {store_model(Path(folder), *options.size) / 1e9:.2f} GB in fp32.\n")
        print("| | Backend | Models | Peak in building the trainer (GB) | Peak up to the first step (GB) |")
        print("|---|---|---|---|---|")
        for side, engine, case in ((side, engine, case) for side in sides for engine in ENGINES for case in CASES):
            results = launch(side, Path(folder), engine, case)
            built, begun = (max(result[key] for result in results) / 1e9 for key in ("built", "begun"))
            print(f"| {side.name} | {ENGINES[engine]} | {CASES[case]} | {built:.2f} | {begun:.2f} |", flush=True)


if __name__ == "__main__":
    main()
