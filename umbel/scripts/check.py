"""`umbel check`: running a few short GRPO steps on synthetic prompts, and reporting the fast paths and timings."""

import io
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback

from umbel.report.text import visible
from umbel.trainers.grpo.config import GRPOConfig
from umbel.trainers.grpo.trainer import GRPOTrainer
from umbel.utils.models import base_model

Section = tuple[str, dict[str, str]]

_PROMPTS, _GROUP, _NEW_TOKENS, _STEPS = 2, 8, 32, 3
_WORDS = ["rivers", "clocks", "bread", "owls", "glass", "trains"]


def check_model(name: str, settings: dict[str, Any], use_peft: bool) -> dict[str, dict[str, str]]:
    """Return the report's sections. If the run fails, the sections so far are followed by one for the failure."""
    sections = {"Model": {"name": name}}
    try:
        with tempfile.TemporaryDirectory() as folder:
            for title, entries in _run(name, _config(folder, settings), use_peft):
                sections.setdefault(title, {}).update(entries)
    except Exception as error:
        position = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{'/'.join(Path(position.filename).parts[-2:])}, line {position.lineno}"
        sections["Failure"] = {type(error).__name__: " ".join(str(error).split()), "raised in": where}
        if isinstance(error, torch.OutOfMemoryError):
            sections["Failure"]["try"] = "--dtype bfloat16 --use_peft"
    return {title: {key: visible(text) for key, text in entries.items()} for title, entries in sections.items()}


def _config(folder: str, settings: dict[str, Any]) -> GRPOConfig:
    return GRPOConfig(
        output_dir=folder,
        per_device_train_batch_size=_PROMPTS * _GROUP,
        num_generations=_GROUP,
        max_completion_length=_NEW_TOKENS,
        max_steps=_STEPS,
        optim="sgd",  # SGD has no optimizer state, so a model that barely fits can be checked
        learning_rate=1e-4,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )


def _run(name: str, config: GRPOConfig, use_peft: bool) -> Iterator[Section]:
    rows = [{"prompt": f"here is a short story about {word}"} for word in _WORDS]
    began = time.perf_counter()
    trainer = GRPOTrainer(name, _distinct_rewards, config, rows, peft_config=_adapter() if use_peft else None)
    started, model = time.perf_counter(), base_model(trainer.model)
    size = f"{sum(each.numel() for each in model.parameters()):,} parameters"
    compute_dtype = {"bf16": "bfloat16", "fp16": "float16"}.get(trainer.accelerator.mixed_precision, model.dtype)
    precision = f"{model.dtype} weights, compute dtype {compute_dtype}".replace("torch.", "")
    yield "Model", {"class": f"{type(model).__name__}, {size}", "precision": precision, "device": str(model.device)}
    yield "Fast paths", _paths(trainer)
    if trainer.memory_plan.needs:
        yield "Memory plan", {"max tokens per pack": f"{trainer.memory_plan.pack_tokens:,}"}

    trainer.remove_callback(PrinterCallback)
    with redirect_stdout(io.StringIO()):  # keep the health summary out of the report
        trainer.train()
    yield "Fast paths", _paths(trainer)  # a fast path may have been turned off during training
    first, *_, last = (log for log in trainer.state.log_history if "step_time" in log)
    timings = {
        "workload": f"{_PROMPTS} prompts x {_GROUP} completions, mean length {last['completions/mean_length']:.0f}",
        "loading and checks": f"{started - began:.1f} s",
        "first step": f"{first['step_time']:.2f} s",
        "warm step": f"{last['step_time']:.2f} s",
        **{f"  {phase}": f"{last[f'time/{phase}']:.2f} s" for phase in ("sampling", "training")},
        "gradient norm": f"{last.get('grad_norm', float('nan')):.3g}",
    }
    if model.device.type == "cuda":
        timings["peak memory"] = f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB"
    yield "Timings", timings


def _paths(trainer: GRPOTrainer) -> dict[str, str]:
    return {name: str(path) for name, path in trainer.fast_paths.items()}


def _distinct_rewards(completions: list[Any], **_: Any) -> list[float]:
    """Return rewards that all differ from each other and from their mean, so that no advantage is zero."""
    return [float(position**2) for position in range(len(completions))]


def _adapter() -> Any:
    from peft import LoraConfig

    return LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
