"""Time a few optimizer steps of one library, through the API that Umbel and TRL share."""

import argparse
import importlib
import json
import resource
import tempfile
import time
from contextlib import nullcontext
from itertools import pairwise
from statistics import fmean

import torch
from datasets import Dataset
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoProcessor,
    AutoTokenizer,
    TrainerCallback,
)

from benchmarks.speed.agent_counts import AgentWork
from benchmarks.speed.agent_workload import SAMPLING, TURNS, Store
from benchmarks.speed.workloads import PACKED_TOKENS, Workload, rewards

WARM_UP_STEPS = 1


class Clock(TrainerCallback):
    """A callback that times each step. Time before the reward call counts as sampling, and time after as training."""

    def __init__(self, work: AgentWork | None = None):
        self.steps, self.tokens, self.work = [], 0, work

    def now(self):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    def reward(self, completion_ids, flat, completions=None, **_):
        self.sampled, self.tokens = self.now(), sum(map(len, completion_ids))
        if self.work:
            self.work.count(completions, completion_ids)
        return rewards(flat)

    def on_train_begin(self, *_, **__):
        self.began = self.sampled = self.now()

    def on_step_end(self, *_, **__):
        ended = self.now()
        self.steps.append(
            {"sampling": self.sampled - self.began, "training": ended - self.sampled, "tokens": self.tokens}
        )
        self.began = self.sampled = ended


def has_bf16(device: str) -> bool:
    if device == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def peak_bytes(device: str) -> int:
    return torch.cuda.max_memory_allocated() if device == "cuda" else resource.getrusage(0).ru_maxrss * 1024


def load(name: str, dtype: torch.dtype, job: argparse.Namespace):
    kind = AutoModelForImageTextToText if job.workload.get("images") else AutoModelForCausalLM
    head = {"num_labels": 1} if job.workload.get("method") == "Reward" else {}
    kind = AutoModelForSequenceClassification if head else kind
    if not job.random_weights:
        return kind.from_pretrained(name, dtype=dtype, **head)
    with torch.device(job.device):
        return kind.from_config(AutoConfig.from_pretrained(name, **head), dtype=dtype)


def processor(job: argparse.Namespace):
    if not job.workload.get("images"):
        return AutoTokenizer.from_pretrained(job.model)
    # On a CPU an image stays one tile. SmolVLM would split it into 17, and TRL's step would take over an hour.
    return AutoProcessor.from_pretrained(job.model, do_image_splitting=job.device != "cpu")


def prompt_tokens(job: argparse.Namespace) -> int:
    workload, encoder = Workload(**job.workload), processor(job)
    rows = workload.rows(job.steps + WARM_UP_STEPS, job.gsm8k)
    if "image" in (row := rows[0]):
        blocks = [{"type": "image", "image": row["image"]}, {"type": "text", "text": row["prompt"][0]["content"]}]
        row["prompt"][0]["content"] = blocks
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    options |= {"tools": [Store(0).tool()]} if job.workload.get("tools") else {}
    prompts = [each["prompt"] for each in (rows if workload.is_supervised else [row])]
    return round(fmean(encoder.apply_chat_template(each, **options)["input_ids"].numel() for each in prompts))


def build(job: argparse.Namespace, dtype: torch.dtype, clock: Clock, **settings):
    workload = Workload(**job.workload)
    in_trl_extras = (job.library, workload.method) == ("trl", "MiniLLM")
    library = importlib.import_module("trl.experimental.minillm" if in_trl_extras else job.library)
    model = load(job.model, dtype, job)
    keywords = {
        "train_dataset": Dataset.from_list(workload.rows(job.steps + WARM_UP_STEPS, job.gsm8k)),
        "processing_class": processor(job),
        "callbacks": [clock],
    }
    if workload.method in ("KTO", "DPO"):
        keywords["ref_model"] = load(job.model, dtype, job)
    if workload.is_supervised:
        settings |= {"train_sampling_strategy": "sequential", "logging_steps": 1}
        settings |= {"packing": True, "max_length": PACKED_TOKENS} if workload.packing else {}
    elif workload.method == "KTO":
        settings |= {"shuffle_dataset": False} if job.library == "umbel" else {}
    else:
        keywords["reward_funcs"] = clock.reward
        settings |= {
            "num_generations": workload.group_size,
            "max_completion_length": workload.max_new_tokens,
            "shuffle_dataset": False,
        }
    if clock.work:
        keywords |= {"tools": [clock.work.store.tool(workload.tools)], "callbacks": [clock, clock.work]}
        settings |= SAMPLING | {"max_tool_calling_iterations": TURNS - 1, "logging_steps": 1}
        settings |= {"tool_concurrency": 64} if job.library == "umbel" else {}  # the store is thread-safe
    if workload.method == "MiniLLM":
        keywords["teacher_model"] = load(job.teacher, dtype, job)
    config = getattr(library, f"{workload.method}Config")(**settings)
    return getattr(library, f"{workload.method}Trainer")(model=model, args=config, **keywords)


def measure(job: argparse.Namespace) -> dict:
    workload, bf16, fastest = Workload(**job.workload), has_bf16(job.device), job.settings == "fastest"
    work = AgentWork(job.tool_seconds, WARM_UP_STEPS) if job.workload.get("tools") else None
    dtype, clock = torch.bfloat16 if bf16 and fastest else torch.float32, Clock(work)
    torch.manual_seed(0)
    is_ours = job.is_current and not job.without
    switched_off = (
        importlib.import_module("benchmarks.techniques.ablation").WITHOUT[job.without] if job.without else nullcontext
    )
    with tempfile.TemporaryDirectory() as folder, switched_off():
        trainer = build(
            job,
            dtype,
            clock,
            output_dir=folder,
            use_cpu=job.device == "cpu",
            bf16=bf16 and not fastest,
            per_device_train_batch_size=workload.batch_size,
            gradient_accumulation_steps=workload.step_rows // workload.batch_size,
            max_steps=job.steps + WARM_UP_STEPS,
            save_strategy="no",
            disable_tqdm=True,
            **({"gradient_checkpointing": False} if fastest else {}),
        )
        products = importlib.import_module("benchmarks.speed.matmuls").Products(trainer) if is_ours else None
        parts = (
            importlib.import_module("benchmarks.speed.parts").Parts(trainer)
            if is_ours and job.device == "cpu"
            else None
        )
        prefills = importlib.import_module("benchmarks.speed.prefills").Prefills(trainer) if is_ours and work else None
        with (
            parts.timing() if parts else nullcontext(),
            products.counting_heads() if products else nullcontext(),
            prefills.counting() if prefills else nullcontext(),
        ):
            trainer.train()

    for step, counts in zip(clock.steps, work.steps if work else (), strict=False):
        step["tokens"] = counts["tokens sampled"]
    if workload.is_supervised:
        seen = [0, *(log["num_tokens"] for log in trainer.state.log_history if "loss" in log)]
        for step, (before, after) in zip(clock.steps, pairwise(seen), strict=True):
            step["tokens"] = after - before
    return {
        "steps": clock.steps[WARM_UP_STEPS:],
        "peak_bytes": peak_bytes(job.device),
        "product_seconds": products and products.seconds(torch.bfloat16 if bf16 else torch.float32)[WARM_UP_STEPS:],
        "parts": parts and parts.steps[WARM_UP_STEPS:],
        "work": work and work.steps[WARM_UP_STEPS:],
        "prefills": prefills and prefills.steps()[WARM_UP_STEPS:],
        "prompt_tokens": prompt_tokens(job),
        "precision": "fp32" if not bf16 else "bf16" if fastest else "bf16 over fp32",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=json.loads)
    print(f"\nRESULT {json.dumps(measure(argparse.Namespace(**parser.parse_args().job)))}", flush=True)
