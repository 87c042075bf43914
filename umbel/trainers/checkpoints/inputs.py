"""Summarizing a run's inputs, so that a resumed run can apply or refuse each change to them."""

import dataclasses
import hashlib
import json
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR
from transformers import Trainer, TrainingArguments
from transformers.trainer import OPTIMIZER_NAME

from umbel.data.rows import is_stream, sampled_rows, short_repr
from umbel.learning.adapters import ADAPTER_SHAPE
from umbel.modeling.own_heads import is_own_head
from umbel.report.jsonl import plain
from umbel.trainers.base.settings import OPTIMIZER_OPTIONS
from umbel.utils.models import base_model, whole_shape
from umbel.utils.secrets import mask_secrets

_INHERITED = {*OPTIMIZER_OPTIONS, "seed", "data_seed", "lr_scheduler_type", "warmup_steps", "max_grad_norm"}
_INHERITED |= {"lr_scheduler_kwargs", "metric_for_best_model", "greater_is_better"}
TRAINED, REFERENCE = "what is trained", "the reference"
# A resumed run does not compare the options with these prefixes, which concern the backend, speed, memory or logging.
_IGNORED_PREFIXES = (
    *("log", "num_completions_to_print", "generate_during_eval", "num_generations_eval", "bf16", "trust_remote_code"),
    *("vllm_", "use_vllm", "use_transformers", "transformers_", "generation_backend", "generation_memory", "cache_"),
    *("max_tokens_per", "gradient_checkpointing", "torch_compile", "precompute_", "ds3_", "pad_to", "dataset_num"),
    *("model_init", "teacher_model_init", "reward_timeout", "reward_retr", "reward_batch", "reward_concurrency"),
    *("rank_wait", "eval_", "pass_", "tool_concurrency", "num_draft_tokens", "inherit_", "worker_"),
    *("context_parallel", "activation_offloading", "tiled_mlp", "offload_optimizer"),
    "steps_per_generation",  # `generation_batch_size` is part of the run's shape.
)
_GROUP_KEYS = {"weight_decay": "weight_decay", "adam_beta1": "betas", "adam_beta2": "betas", "adam_epsilon": "eps"}


def run_summary(trainer: Trainer, options: Mapping[str, Any], frozen: str, **others: Any) -> dict[str, Any]:
    """Return a summary of everything that a resumed run compares with its checkpoint.

    Args:
        options: The config's values at the start of the run.
        frozen: The `weights_summary` of the policy's frozen parameters.
        others: The `weights_summary` of the reference and of the teacher, each of which may be None.
    """
    return {
        **_options_summary(trainer.args, options),
        **{f"the {role}": summary for role, summary in others.items() if summary},
        **model_summary(trainer.model, trainer.processing_class),
        "the list of rewards": getattr(trainer, "reward_func_names", []),
        "the trainer's class": type(trainer).__name__,
        "the frozen part of the model": frozen,
        "`train_dataset`": data_summary(trainer.train_dataset),
    }


def _options_summary(args: TrainingArguments, values: Mapping[str, Any]) -> dict[str, Any]:
    own = set(dataclasses.fields(args)) - set(dataclasses.fields(TrainingArguments))
    names = _INHERITED | {field.name for field in own if not field.name.startswith(_IGNORED_PREFIXES)}
    names |= {field.name for field in own if field.name.startswith("vllm_importance_")}  # These change the loss.
    if not values["lr_scheduler_type"].startswith("constant"):  # The schedule then depends on the run's length.
        names |= {"max_steps", "num_train_epochs"}
    chosen = {name: plain(getattr(values[name], "value", values[name])) for name in sorted(names & values.keys())}
    if "reward_failure" in chosen:  # Compare what the default means, since checkpoints store that.
        chosen["reward_failure"] = chosen["reward_failure"] or args.reward_policy.on_failure
    return {f"`{name}`": value for name, value in mask_secrets(chosen).items()}


def model_summary(model: nn.Module, tokenizer: Any) -> dict[str, Any]:
    trained = [each for name, each in model.named_parameters() if each.requires_grad and not is_own_head(name)]
    sizes = [whole_shape(each).numel() for each in trained]
    adapter = getattr(model, "active_peft_config", None)
    shape = {name: getattr(adapter, name) for name in ADAPTER_SHAPE if hasattr(adapter, name)}
    shape.pop("target_modules", None)  # PEFT rewrites this list, and the parameter counts reveal any change.
    return {
        TRAINED: f"{sum(sizes)} numbers in {len(sizes)} tensors",
        "the embeddings' dtype": str(base_model(model).get_input_embeddings().weight.dtype),
        **{f"the adapter's `{name}`": plain(getattr(value, "value", value)) for name, value in shape.items()},
        "the chat template": f"one with the checksum {text_checksum(str(getattr(tokenizer, 'chat_template', None)))}",
    }


def data_summary(dataset: Any) -> str:
    if is_stream(dataset):  # Reading a stream here might consume it.
        return "a stream"
    text = json.dumps(sampled_rows(dataset), default=short_repr, skipkeys=True)
    return f"{len(dataset)} rows with the checksum {text_checksum(text)}"


def compare_inputs(folder: Path, stored: Mapping[str, Any], ours: Mapping[str, Any]) -> set[str]:
    """Raise for changes that a resumed run cannot apply. Warn about the other changes, and return their names."""
    changed = {name: (value, ours[name]) for name, value in stored.items() if ours.get(name, value) != value}
    if TRAINED in changed:
        raise ValueError(
            f"{folder} trained {stored[TRAINED]}, and this trainer has {ours[TRAINED]}. Build it from the same model "
            "and `peft_config`, or pass the folder as `model` and train afresh."
        )
    if "`optim`" in changed and len({name.removesuffix("_fused") for name in changed["`optim`"]}) > 1:
        raise ValueError(
            f"{folder} holds the state of the optimizer {stored['`optim`']!r}, not {ours['`optim`']!r}. Restore "
            "`optim`, or pass the folder as `model` and train afresh."
        )
    for name in changed.keys() & {"`optim_args`", "`optim_target_modules`"}:
        raise ValueError(
            f"{folder} holds the state of an optimizer that was built with {name} = {stored[name]!r}. Restore that, or "
            "pass the folder as `model` and train afresh."
        )
    for name, (old, new) in changed.items():
        warnings.warn(f"In {folder}, {name} was {old!r}, and now it is {new!r}. The new one applies.", stacklevel=2)
    return {name.strip("`") for name in changed}


def text_checksum(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=4).hexdigest()


def hyperparameters(optimizer: Any) -> list[dict[str, Any]]:
    return [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]


def inherit_state(optimizer: Any, folder: str | None) -> None:
    """Give a new optimizer the state that is stored in the checkpoint `folder`, but keep its own hyperparameters."""
    if not folder or not (path := Path(folder, OPTIMIZER_NAME)).is_file():
        raise ValueError(
            f"`inherit_optimizer_state` needs a model that is a checkpoint folder with an {OPTIMIZER_NAME}, as runs "
            "without FSDP2 or DeepSpeed save it. Pass such a folder as the model, or remove the option."
        )
    stored, own = torch.load(path, map_location="cpu", weights_only=True), optimizer.state_dict()
    theirs, ours = ([(group["params"], set(group)) for group in each["param_groups"]] for each in (stored, own))
    if theirs != ours:
        raise ValueError(
            f"The optimizer in {folder} is of another kind, or trained other parameters. Use the same `optim` and "
            "adapter as that run, or remove `inherit_optimizer_state`."
        )
    optimizer.load_state_dict(own | {"state": stored["state"]})


def follow_options(optimizer: Any, scheduler: Any, fresh: list[dict[str, Any]], changed: Collection[str]) -> None:
    """Apply the `changed` options to an optimizer and a scheduler that were loaded from a checkpoint.

    `fresh` holds the optimizer's `hyperparameters` from before the load. All other values stay as they were saved,
    because a callback or a scheduler may have changed them.
    """
    scheduler, groups, is_changed = getattr(scheduler, "scheduler", scheduler), optimizer.param_groups, bool(changed)
    if "learning_rate" in changed and not hasattr(scheduler, "optimizer"):
        raise ValueError("This scheduler cannot take a new `learning_rate` on a resume. Restore the earlier value.")
    for group, wanted in zip(groups, fresh, strict=True):
        group.update({key: wanted[key] for name, key in _GROUP_KEYS.items() if name in changed and key in wanted})
        old, new = group.get("initial_lr"), wanted.get("initial_lr")
        if new is not None and old != new:
            group["lr"], group["initial_lr"], is_changed = group["lr"] * new / old if old else new, new, True
        elif "learning_rate" in changed:
            group["lr"] = wanted["lr"]
    if not is_changed:
        return
    if hasattr(scheduler, "base_lrs"):
        scheduler.base_lrs = [group["initial_lr"] for group in groups]
    if isinstance(scheduler, LambdaLR):  # The schedule's length, warmup or shape may have changed too.
        for group, factor in zip(groups, scheduler.lr_lambdas, strict=True):
            group["lr"] = group["initial_lr"] * factor(scheduler.last_epoch)
    scheduler._last_lr = [group["lr"] for group in groups]
