"""Time a few optimizer steps of one library, through the API that Umbel and TRL share. Prints one line of JSON."""

import argparse
import importlib
import json
import resource
import tempfile
import time

import torch
from datasets import Dataset
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from benchmarks.workloads import WORKLOADS, rewards


class Clock(TrainerCallback):
    """Splits a step where the reward function is called: before it lies sampling, after it training."""

    def __init__(self):
        self.steps = []

    def now(self):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    def reward(self, completion_ids, flat, **_):
        self.sampled, self.tokens = self.now(), sum(map(len, completion_ids))
        return rewards(flat)

    def on_train_begin(self, *_, **__):
        self.began = self.now()

    def on_step_end(self, *_, **__):
        ended = self.now()
        self.steps.append(
            {"sampling": self.sampled - self.began, "training": ended - self.sampled, "tokens": self.tokens}
        )
        self.began = ended


def has_bf16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def measure(options: argparse.Namespace) -> dict:
    library = importlib.import_module(options.library)
    workload = WORKLOADS[options.workload]
    bf16, fastest = has_bf16(options.device), options.settings == "fastest"
    dtype = torch.bfloat16 if bf16 and fastest else torch.float32
    torch.manual_seed(0)
    if options.random_weights:
        with torch.device(options.device):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model), dtype=dtype)
    else:
        model = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    rows = workload.rows(4 * (options.steps + 1))

    clock = Clock()
    with tempfile.TemporaryDirectory() as folder:
        config = library.GRPOConfig(
            output_dir=folder,
            use_cpu=options.device == "cpu",
            bf16=bf16 and not fastest,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=4,
            num_generations=8,
            max_completion_length=workload.max_new_tokens,
            max_steps=options.steps + 1,
            shuffle_dataset=False,
            save_strategy="no",
            disable_tqdm=True,
            **({"gradient_checkpointing": False} if fastest else {}),
        )
        dataset = Dataset.from_list(rows)
        library.GRPOTrainer(model, clock.reward, config, dataset, processing_class=tokenizer, callbacks=[clock]).train()

    on_gpu = options.device == "cuda"
    return {
        "steps": clock.steps[1:],  # the first warms up
        "peak_bytes": torch.cuda.max_memory_allocated() if on_gpu else resource.getrusage(0).ru_maxrss * 1024,
        "prompt_tokens": len(tokenizer.apply_chat_template(rows[0]["prompt"], add_generation_prompt=True)["input_ids"]),
        "precision": "fp32" if not bf16 else "bf16" if fastest else "bf16 over fp32",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("options", type=json.loads)
    print(json.dumps(measure(argparse.Namespace(**parser.parse_args().options))))
