"""A few short steps of GRPO on made-up prompts, and a report of how they went."""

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
    """The report's sections. Whatever goes wrong is the last of them, after all that was learnt before."""
    sections = {"Model": {"name": name}}
    try:
        with tempfile.TemporaryDirectory() as folder:
            for title, entries in _run(name, _config(folder, settings), use_peft):
                sections.setdefault(title, {}).update(entries)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{'/'.join(Path(place.filename).parts[-2:])}, line {place.lineno}"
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
        optim="sgd",  # it has no state, so a model that barely fits can be checked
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
    trainer = GRPOTrainer(name, _by_place, config, rows, peft_config=_adapter() if use_peft else None)
    started, model = time.perf_counter(), base_model(trainer.model)
    size = f"{sum(each.numel() for each in model.parameters()):,} parameters"
    computing = {"bf16": "bfloat16", "fp16": "float16"}.get(trainer.accelerator.mixed_precision, model.dtype)
    precision = f"{model.dtype} weights, computing in {computing}".replace("torch.", "")
    yield "Model", {"class": f"{type(model).__name__}, {size}", "precision": precision, "device": str(model.device)}
    yield "Fast paths", _paths(trainer)
    if trainer.memory_plan.needs:
        yield "Memory plan", {"most tokens in a pack": f"{trainer.memory_plan.pack_tokens:,}"}

    trainer.remove_callback(PrinterCallback)
    with redirect_stdout(io.StringIO()):  # the health summary would break into the report
        trainer.train()
    yield "Fast paths", _paths(trainer)  # one may have given up since
    first, *_, last = (log for log in trainer.state.log_history if "step_time" in log)
    timings = {
        "work": f"{_PROMPTS} prompts x {_GROUP}, of {last['completions/mean_length']:.0f} new tokens on average",
        "loading and proofs": f"{started - began:.1f} s",
        "first step": f"{first['step_time']:.2f} s",
        "warm step": f"{last['step_time']:.2f} s",
        **{f"  {phase}": f"{last[f'time/{phase}']:.2f} s" for phase in ("sampling", "training")},
        "gradient norm": f"{last.get('grad_norm', float('nan')):.3g}",
    }
    if model.device.type == "cuda":
        timings["peak memory"] = f"{torch.cuda.max_memory_allocated() / 1e9:.1f} GB"
    yield "A short step", timings


def _paths(trainer: GRPOTrainer) -> dict[str, str]:
    return {name: str(path) for name, path in trainer.fast_paths.items()}


def _by_place(completions: list[Any], **_: Any) -> list[float]:
    """No two are equal, nor is any their mean, so every completion is trained on."""
    return [float(place**2) for place in range(len(completions))]


def _adapter() -> Any:
    from peft import LoraConfig

    return LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
