"""Time a few optimizer steps of one library on one of the GPU workloads."""

import argparse
import importlib
import json
import tempfile
import time
from dataclasses import replace
from statistics import median

import torch
from datasets import Dataset
from transformers import BitsAndBytesConfig

from benchmarks.gpu.workloads import SHAPES, WORKLOADS, make_model, make_tokenizer, set_mean_length
from benchmarks.speed.worker import Clock, peak_bytes


class LengthClock(Clock):
    def __init__(self):
        super().__init__()
        self.lengths = []

    def reward(self, completion_ids, **_):
        self.lengths.append(list(map(len, completion_ids)))
        return super().reward(completion_ids, flat=[False] * len(completion_ids))


def scoring_prompts(umbel) -> type:
    class ScoringPrompts(umbel.GRPOTrainer):
        def generate(self, prompts):
            def moved(sample):
                prompt, completion = sample.prompt, umbel.Completion(sample.prompt.ids[16:] + sample.completion.ids)
                return umbel.Sample(replace(prompt, ids=prompt.ids[:16]), completion)

            return list(map(moved, super().generate(prompts)))

    return ScoringPrompts


def build(job: argparse.Namespace, rows: list[dict], folder: str, clock: Clock):
    library, workload, defaults = importlib.import_module(job.library), WORKLOADS[job.workload], job.settings != "plain"
    dtype = torch.float32 if job.settings == "defaults" or job.device == "cpu" else torch.bfloat16
    model, tokenizer = make_model(job.shape, dtype, job.device), make_tokenizer(SHAPES[job.shape][0])
    settings = {
        "output_dir": folder,
        "use_cpu": job.device == "cpu",
        "bf16": defaults and job.device == "cuda",
        "gradient_checkpointing": defaults,
        "per_device_train_batch_size": min(workload.prompts * workload.group, 8),
        "gradient_accumulation_steps": max(workload.prompts * workload.group // 8, 1),
        "max_steps": job.warm_up + job.steps,
        "logging_steps": 1,
        "learning_rate": 1e-9,  # so that training does not change the completion lengths
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    keywords = {"train_dataset": Dataset.from_list(rows), "processing_class": tokenizer, "callbacks": [clock]}
    if job.settings in ("lora", "qlora"):
        adapter = importlib.import_module("peft").LoraConfig
        keywords["peft_config"] = adapter(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    if workload.group == 1:
        reference = None if job.settings == "lora" else make_model(job.shape, dtype, job.device)
        return library.KTOTrainer(model, reference, args=library.KTOConfig(**settings), **keywords)

    set_mean_length(model, workload.mean, workload.alphabet)
    settings |= getattr(job, "options", {})
    settings |= {"num_generations": workload.group, "max_completion_length": workload.longest, "shuffle_dataset": False}
    if job.vllm:  # vLLM loads the model from a folder
        for part in (model, tokenizer):
            part.save_pretrained(folder)
        model.name_or_path = model.config.name_or_path = folder
        context = workload.common + workload.own[1] + workload.longest
        settings |= {"use_vllm": True, "vllm_mode": "colocate", "vllm_max_model_length": context}
    if job.settings == "qlora":  # weights are quantized as they load
        model.save_pretrained(stored := f"{folder}/base")
        model, keywords["quantization_config"] = (
            stored,
            BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
        )
    if workload.scores_prompt:
        settings["max_prompt_length"] = workload.common + workload.own[1]
    kind = scoring_prompts(library) if workload.scores_prompt else library.GRPOTrainer
    return kind(model, clock.reward, args=library.GRPOConfig(**settings), **keywords)


def limit_seconds(job: argparse.Namespace, rows: list[dict], lengths: list[list[int]]) -> float:
    """Return a lower bound on a step's time, from the device's memory bandwidth and matmul throughput.

    It counts only reading the weights and the KV cache for each decoded token, and the matrix multiplications of the
    prefill and of training.
    """
    workload, (vocabulary, width, inner, layers, heads) = WORKLOADS[job.workload], SHAPES[job.shape]
    head_width, dtype = (32, torch.float32) if job.shape == "tiny" else (128, torch.bfloat16)
    body, head = layers * width * (3 * inner + 2 * (heads + 8) * head_width), vocabulary * width
    products = 4 if "lora" in job.settings else 6
    prompts = sum(len(row["prompt"].split()) for row in rows) * workload.prompts / len(rows)
    bandwidth, rate = device_rates(job.device, dtype)
    if workload.group == 1:  # KTO adds two reference passes, and one policy pass without gradient
        tokens = sum(len(row["completion"].split()) for row in rows) * workload.prompts / len(rows)
        return ((products + 4) * body * prompts + (products + 6) * (body + head) * tokens) / rate

    def step(drawn: list[int]) -> float:
        drawn = [min(length, workload.longest) for length in drawn]
        cached = sum(length**2 / 2 for length in drawn) + prompts * max(drawn)
        read = (max(drawn) * (body + head) + cached * 2 * layers * 8 * head_width) * dtype.itemsize
        distinct = prompts - workload.common * (workload.prompts - 1)
        return read / bandwidth + ((products + 2) * body * distinct + products * (body + head) * sum(drawn)) / rate

    return median(map(step, lengths))


def device_rates(device: str, dtype: torch.dtype) -> tuple[float, float]:
    """Measure the device's peak memory bandwidth in bytes per second, and its peak FLOPs per second."""
    size = 8192 if device == "cuda" else 512
    matrix, block = (torch.randn(rows, size, dtype=dtype, device=device) for rows in (size, 8 * size))

    def seconds(work) -> float:
        began = time.perf_counter()
        work()[0, 0].item()
        return time.perf_counter() - began

    copying, multiplying = (min(seconds(work) for _ in range(20)) for work in (block.clone, lambda: block @ matrix))
    return 2 * block.nbytes / copying, 16 * size**3 / multiplying


def measure(job: argparse.Namespace) -> dict:
    rows, clock = WORKLOADS[job.workload].rows(job.warm_up + job.steps, SHAPES[job.shape][0]), LengthClock()
    if job.gibibytes:
        torch.cuda.set_per_process_memory_fraction(min(job.gibibytes * 2**30 / torch.cuda.mem_get_info()[1], 1.0))
    with tempfile.TemporaryDirectory() as folder:
        began = clock.now()
        trainer = build(job, rows, folder, clock)
        start_up = clock.now() - began
        trainer.train()
    off = [name for name, path in getattr(trainer, "fast_paths", {}).items() if not path and "varlen" not in name]
    last = next(each for each in reversed(trainer.state.log_history) if "loss" in each)
    counts = [
        f"{name} {last[name]:g}"
        for name in ("sampling/preemptions", "sampling/tokens_per_pass", "recompiles")
        if last.get(name)
    ]
    return {
        "notes": "; ".join([*counts, *(f"`{name}` is off" for name in off)]),
        "memory_plan": str(getattr(trainer, "memory_plan", "")),
        "steps": clock.steps[job.warm_up :],
        "start_up": start_up,
        "first": clock.steps[0]["sampling"] + clock.steps[0]["training"],
        "peak_bytes": peak_bytes(job.device),
        "limit": limit_seconds(job, rows, clock.lengths[job.warm_up :]),
        "fast_paths": str(getattr(trainer, "fast_paths", "")),
        "device": torch.cuda.get_device_name() if job.device == "cuda" else "a CPU",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=json.loads)
    print(f"\nRESULT {json.dumps(measure(argparse.Namespace(**parser.parse_args().job)))}", flush=True)
