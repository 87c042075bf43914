"""Building a run's record from its trainer. `umbel.report.record` reads and writes the file."""

import dataclasses
import functools
import hashlib
import inspect
import platform
import sys
import uuid
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from datasets import IterableDataset
from torch import nn
from transformers import Trainer

from umbel.config.base import BaseConfig
from umbel.data.images import undecoded
from umbel.data.messages import listed_messages
from umbel.data.rows import is_stream, sampled_rows
from umbel.modeling.vision import image_token
from umbel.report.record import read_record
from umbel.saving.adapters import config_overrides
from umbel.trainers.base.source import named_datasets
from umbel.trainers.checkpoints.inputs import data_summary, text_checksum
from umbel.utils.models import base_model, stored_revision
from umbel.utils.secrets import mask_secrets, remember_attributes, remember_settings
from umbel.utils.seeds import seeded

_LIBRARIES = ("umbel", "transformers", "torch", "accelerate", "datasets", "peft", "bitsandbytes", "vllm", "deepspeed")
_OUTCOMES = (
    "loss",
    "reward",
    "kl",
    "entropy",
    "mean_token_accuracy",
    "rewards/margins",
    "margin",
    "minillm/reverse_kl",
)
_STREAMED_ROWS = 16
_PROMPT_COLUMNS = ("prompt", "messages", "conversations", "chosen")


class RunRecord:
    """The provenance of a run: its models, data, code and options.

    Attributes:
        id: The run's id. A resumed run takes the id of its checkpoint.
        models: Where the policy, the reference and the teachers came from.
        script: The options of the command that built the trainer, if a command built it.
        best_step: The step whose weights `load_best_model_at_end` has restored, if any.
    """

    def __init__(self, algorithm: str, name: str | None, policy: nn.Module, loaded_dtype: torch.dtype) -> None:
        self.id, self._algorithm = uuid.uuid4().hex[:12], algorithm
        self.models: dict[str, Any] = {"model": model_source(policy, name) | {"dtype": _dtype_name(loaded_dtype)}}
        self.best_step: int | None = None
        self.script: dict[str, Any] = {}
        self._created, self._resumed_from = datetime.now(UTC).isoformat(timespec="seconds"), None
        source = self.models["model"]["path"] and read_record(self.models["model"]["path"])
        self._parent = source and {"id": source["id"], "step": source["step"], "path": self.models["model"]["path"]}
        self._inputs: dict[str, Any] | None = None

    def begin(self, trainer: Trainer, code: Mapping[str, Any]) -> None:
        """Fingerprint the data and the user's code now, since their files may be edited while the run goes on."""
        self.best_step = None
        with seeded(0):  # A dataset's transform may draw random numbers.
            held_out = {name: _dataset(rows) for name, rows in named_datasets(trainer.eval_dataset).items()}
            self._inputs = {
                "data": {"train": _dataset(trainer.train_dataset), "eval": held_out},
                "prompt_format": self._prompt_format(trainer),
                "code": {kind: list(map(code_source, each)) for kind, each in code.items() if each},
            }
        self._inputs["data"]["train"] |= _data_source(self.script.get("dataset_name"))
        for each in held_out.values():
            each |= _data_source(self.script.get("eval_dataset_name") or self.script.get("dataset_name"))

    @property
    def has_begun(self) -> bool:
        return self._inputs is not None

    def code_summary(self) -> dict[str, str]:
        """Return a checksum of each of the user's functions and classes, so that a resumed run can report changes."""
        sources = [each for kind in (self._inputs or {})["code"].values() for each in kind if each.get("sha256")]
        return {f"the code of `{each['name']}`": f"one with the hash {each['sha256'][:8]}" for each in sources}

    def resume(self, stored: Mapping[str, Any] | None, checkpoint: Path, step: int) -> None:
        self._resumed_from = {"path": str(checkpoint.resolve()), "step": step}  # type: ignore[assignment]
        if stored is None:
            return
        # The model was loaded from one of this run's own saves.
        if self._parent and self._parent["id"] == stored["id"]:
            self.models["model"] = stored["model"]
        self.id, self._created, self._parent = stored["id"], stored["created"], stored["parent"]

    def as_dict(self, trainer: Trainer, attempt: str) -> dict[str, Any]:
        args, policy, step = trainer.args, base_model(trainer.model), self.best_step or trainer.state.global_step
        history = [entry for entry in trainer.state.log_history if entry.get("step", 0) <= step]
        fields = [field for field in dataclasses.fields(args) if field.init]
        return {
            "id": self.id,
            "attempt": attempt,
            "created": self._created,
            "step": step,
            "algorithm": self._algorithm,
            "trainer": f"{type(trainer).__module__}.{type(trainer).__qualname__}",
            "command": mask_secrets(sys.orig_argv),
            "parent": self._parent,
            "resumed_from": self._resumed_from,
            **self.models,
            "reads_images": image_token(policy) is not None,
            **(self._inputs or {}),
            "metrics": {name: value for entry in history for name, value in entry.items() if _is_outcome(name)},
            "versions": _versions(),
            "hardware": _hardware(args),
            "script": mask_secrets(_as_json(self.script)),
            "changed_options": [each.name for each in fields if _is_changed(getattr(args, each.name), each.default)],
            "options": mask_secrets({each.name: _as_json(getattr(args, each.name)) for each in fields}),
        }

    def _prompt_format(self, trainer: Trainer) -> dict[str, Any]:
        """Describe the prompt format, from the command's options or else from what some rows have in common."""
        dataset = trainer.train_dataset
        if isinstance(dataset, IterableDataset):  # Unlike other streams, it is known to restart from its first row.
            dataset = list(undecoded(dataset).take(_STREAMED_ROWS))
        chats = [] if dataset is None or is_stream(dataset) else list(map(_chat_of, sampled_rows(dataset)))
        systems, given = [_system_prompt_of(chat) for chat in chats], self.script.get("system_prompt")
        shared = systems[0] if systems and systems.count(systems[0]) == len(systems) else None
        return {
            "as_chat": bool(self.script.get("as_chat") or given is not None or (chats and all(chats))),
            "system_prompt": shared if given is None else given,
            "is_from_rows": given is None and shared is not None,
            "chat_template_kwargs": mask_secrets(getattr(trainer.args, "chat_template_kwargs", None)),
            "chat_template_checksum": text_checksum(str(getattr(trainer.processing_class, "chat_template", None))),
        }


def model_source(model: nn.Module, name: str | None = None) -> dict[str, Any]:
    """Describe where a model came from. `name` is the name by which it was loaded, which may be that of an adapter."""
    base = base_model(model)
    quantization = getattr(base.config, "quantization_config", None)
    source = _location(name or base.name_or_path) | {
        "revision": stored_revision(base),
        "dtype": _dtype_name(base.get_input_embeddings().weight.dtype),
        "quantization": _as_json(quantization),
    }
    if getattr(model, "peft_config", None):
        source["base"] = _location(base.name_or_path) | {"config_overrides": config_overrides(base)}
    return source


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def code_source(given: Any) -> dict[str, Any]:
    """Describe a reward function, tool, environment or harness by its name, its file and their SHA-256 hashes."""
    if isinstance(given, str | Path | nn.Module):
        return _location(given.name_or_path if isinstance(given, nn.Module) else str(given))  # type: ignore[arg-type]
    while isinstance(given, functools.partial):
        remember_settings(given.keywords)
        given = given.func
    given = inspect.unwrap(getattr(given, "function", given))
    remember_attributes(given)
    definition = given if inspect.isroutine(given) or inspect.isclass(given) else type(given)
    source = {"name": definition.__qualname__, "module": definition.__module__, "path": None, "sha256": None}
    with suppress(OSError, TypeError):  # There is no source for a built-in, or for code typed into an interpreter.
        source["sha256"] = hashlib.sha256(inspect.getsource(definition).encode()).hexdigest()
        path = Path(inspect.getfile(definition)).resolve()
        source |= {"file_sha256": hashlib.sha256(path.read_bytes()).hexdigest(), "path": str(path)}
    return source


def _location(name: str | None) -> dict[str, Any]:
    path = str(Path(name).resolve()) if name and Path(name).exists() else None
    return {"name": mask_secrets(name) or None, "path": path}


def _dataset(rows: Any) -> dict[str, Any]:
    name = getattr(getattr(rows, "info", None), "dataset_name", None)
    files = list(getattr(getattr(rows, "info", None), "download_checksums", None) or ())
    source = _location(files[0] if len(files) == 1 else name)
    return source | {"fingerprint": None if rows is None else data_summary(rows)}


def _data_source(name: str | None) -> dict[str, Any]:
    source = _location(name) if name else {}
    if name and Path(name).is_file():
        with Path(name).open("rb") as file:
            source["sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
    return source


def _chat_of(row: Any) -> list[Any]:
    cells = row if isinstance(row, Mapping) else {}
    chat = next(filter(None, (listed_messages(cells.get(name)) for name in _PROMPT_COLUMNS)), [])
    return [{"role": "system", "content": cells["system"]}, *chat] if cells.get("system") else chat


def _system_prompt_of(chat: list[Any]) -> str | None:
    first = chat[0] if chat and isinstance(chat[0], Mapping) else {}
    text = first.get("content", first.get("value"))
    if isinstance(text, list) and all(isinstance(block, Mapping) and block.get("text") for block in text):
        text = "".join(block["text"] for block in text)
    return text if first.get("role", first.get("from")) == "system" and isinstance(text, str) else None


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(name): _as_json(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if hasattr(value, "to_dict"):
        return _as_json(value.to_dict())
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _as_json(vars(value))
    if callable(value):  # The repr of a `partial` could reveal its arguments.
        return code_source(value)["name"]
    value = getattr(value, "value", value)
    return value if value is None or isinstance(value, str | int | float) else str(value)


def _is_changed(value: Any, default: Any) -> bool:
    return default is not dataclasses.MISSING and value != default


def _is_outcome(name: str) -> bool:
    return name in _OUTCOMES or (name.startswith("eval_") and name.endswith(tuple(f"_{each}" for each in _OUTCOMES)))


@functools.cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[library] = metadata.version(library)
    return versions


def _hardware(args: BaseConfig) -> dict[str, Any]:
    device = torch.cuda.get_device_name(args.device) if args.device.type == "cuda" else args.device.type
    return {"platform": platform.platform(), "device": device, "processes": args.world_size}
