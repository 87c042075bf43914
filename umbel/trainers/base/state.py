"""What a checkpoint holds beyond Trainer's own state: JSON, with its tensors in a safetensors file beside it."""

import dataclasses
import json
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor

from umbel.trainers.rollout.schedule import Rollout
from umbel.types import Completion, Group, Prompt, Sample

FORMAT_VERSION = 1
STATE_FILE = "umbel_state.json"
TENSOR_FILE = "umbel_state.safetensors"
REFERENCE_FILE = "umbel_reference.safetensors"

_TENSOR_KEY = "__tensor__"


@dataclass
class Progress:
    """Where a run stands.

    Attributes:
        shape: The trainer, engine and batch sizes that give the checkpoint its meaning.
        cursor: The epoch and offset of the next prompt.
        prompts: How many prompts have been sampled. Seeds follow from it.
        tokens: How many prompt and completion tokens have been sampled.
        dealt: How many nominal micro-batches have been trained on.
        rollout: One that later steps will still train on.
        extra: What only one algorithm needs.
    """

    shape: dict[str, Any]
    cursor: tuple[int, int] = (0, 0)
    prompts: int = 0
    tokens: int = 0
    dealt: int = 0
    entropy_coef: float = 0.0
    entropy_is_low: bool = False
    rollout: Rollout | None = field(default=None, repr=False)
    extra: dict[str, Any] = field(default_factory=dict)

    def save(self, folder: Path) -> None:
        tensors: dict[str, Tensor] = {}

        def encode(value: Any) -> Any:
            if isinstance(value, Rollout):
                kept = [sample in value.kept for sample in value.samples]
                return {"groups": [group.samples for group in value.groups], "kept": kept}
            if isinstance(value, Progress | Sample | Prompt | Completion):
                return {part.name: getattr(value, part.name) for part in dataclasses.fields(value)}
            if isinstance(value, Tensor):
                tensors[key := str(len(tensors))] = value.detach().cpu().contiguous().clone()
                return {_TENSOR_KEY: key}
            if hasattr(value, "tolist"):
                return value.tolist()
            warnings.warn(
                f"A sample holds a {type(value).__name__}, which a checkpoint stores as text. Keep to tensors and "
                "JSON values in whatever `token_loss` reads.",
                stacklevel=2,
            )
            return str(value)

        text = json.dumps({"format_version": FORMAT_VERSION, "progress": self}, default=encode)
        save_file(tensors, folder / TENSOR_FILE)
        (folder / STATE_FILE).write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, folder: Path, shape: dict[str, Any]) -> "Progress":
        """Read a checkpoint's progress, provided that it was made with batches of the same `shape`."""
        tensors = load_file(folder / TENSOR_FILE)
        stored = json.loads(
            (folder / STATE_FILE).read_text(encoding="utf-8"),
            object_hook=lambda value: tensors[value[_TENSOR_KEY]] if value.keys() == {_TENSOR_KEY} else value,
        )
        if stored["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"{folder} has format version {stored['format_version']}, and this Umbel reads up to {FORMAT_VERSION}. "
                "Upgrade Umbel."
            )
        fields = stored["progress"]
        if changed := [f"{name} = {value}" for name, value in fields["shape"].items() if shape.get(name) != value]:
            raise ValueError(
                f"{folder} was trained with {', '.join(changed)}, and its state means nothing otherwise. "
                "Restore that, or pass the folder as `model` and train afresh."
            )
        return cls(**fields | {"cursor": tuple(fields["cursor"]), "rollout": _read_rollout(fields["rollout"])})


def _read_rollout(stored: dict[str, Any] | None) -> Rollout | None:
    if stored is None:
        return None
    rollout = Rollout([Group([_read_sample(sample) for sample in group]) for group in stored["groups"]], set())
    rollout.kept = {sample for sample, kept in zip(rollout.samples, stored["kept"], strict=True) if kept}
    return rollout


def _read_sample(stored: dict[str, Any]) -> Sample:
    prompt, completion = Prompt(**stored.pop("prompt")), Completion(**stored.pop("completion"))
    return Sample(prompt, completion, rewards=tuple(stored.pop("rewards")), **stored)
