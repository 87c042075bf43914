"""Storing a trainer's `state_dict` in a checkpoint, as JSON with a safetensors file for its tensors and tokens."""

import json
import os
import warnings
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor

from umbel.routes import Routes
from umbel.trainers.checkpoints.format_1 import from_format_1
from umbel.transcript import Transcript, Turn
from umbel.types import Completion, Fork, ImageSpan, Prompt, Sample
from umbel.utils.secrets import mask_known

FORMAT_VERSION = 6
STATE_FILE = "umbel_state.json"
TENSOR_FILE = "umbel_state.safetensors"

_RECORDS: dict[str, Any] = {"__prompt__": Prompt, "__completion__": Completion, "__sample__": Sample}
_RECORDS |= {"__span__": ImageSpan, "__transcript__": Transcript, "__routes__": Routes}


def save_state(folder: Path, shape: dict[str, Any], state: dict[str, Any]) -> None:
    """Write `state` with its `shape`: the trainer, the distributed backend and the batch sizes that it fits."""
    tensors: dict[str, Tensor] = {}
    keys: dict[int, str] = {}
    pixels: dict[int, np.ndarray] = {}
    masks: dict[bytes, np.ndarray] = {}

    def stored(value: Tensor | np.ndarray) -> str:
        if id(value) not in keys:  # The samples of a group share their prompt, which is stored only once.
            keys[id(value)] = key = str(len(keys))
            tensor = torch.tensor(np.ascontiguousarray(value)) if isinstance(value, np.ndarray) else value.detach()
            tensors[key] = tensor.cpu().reshape(value.shape).contiguous().clone()
        return keys[id(value)]

    def encode(value: Any) -> Any:
        for tag, kind in _RECORDS.items():
            if isinstance(value, kind):
                return {tag: {part.name: vars(value)[part.name] for part in fields(kind)}}
        if isinstance(value, Tensor):
            return {"__tensor__": stored(value)}
        if isinstance(value, np.ndarray) and value.dtype.kind in "bifu":
            return {"__array__": stored(value)}
        if isinstance(value, Image.Image):
            if id(value) not in pixels:
                pixels[id(value)] = np.array(value if value.mode in ("L", "RGBA") else value.convert("RGB"))
            return {"__image__": stored(pixels[id(value)])}
        if isinstance(value, bytes):
            return {"__bytes__": stored(masks.setdefault(value, np.frombuffer(value, np.uint8)))}
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if hasattr(value, "tolist"):
            return value.tolist()
        warnings.warn(
            f"A sample or a `state_dict` holds a {type(value).__name__}, which a checkpoint stores as text. Keep to "
            "tensors, arrays and JSON values in whatever a resumed run reads.",
            stacklevel=2,
        )
        return str(value)

    text = json.dumps({"format_version": FORMAT_VERSION, "shape": shape, "state": state}, default=encode)
    save_file(tensors, folder / TENSOR_FILE)
    (folder / STATE_FILE).write_text(json.dumps(mask_known(json.loads(text))), encoding="utf-8")


def load_state(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the shape and the state that `save_state` wrote."""
    tensors = load_file(folder / TENSOR_FILE)

    @cache  # The samples of a group share their images.
    def array(key: str) -> np.ndarray:
        return tensors[key].numpy().copy()

    image = cache(lambda key: Image.fromarray(array(key)))
    as_bytes = cache(lambda key: array(key).tobytes())

    def decode(value: dict[str, Any]) -> Any:
        match list(value.items()):
            case [("__tensor__", key)]:
                return tensors[key].clone()  # Without a copy, the tensor would keep the whole file in memory.
            case [("__array__", key)]:
                return array(key)
            case [("__image__", key)]:
                return image(key)
            case [("__bytes__", key)]:
                return as_bytes(key)
            case [("__completion__", parts)]:
                allowed = None if parts.get("allowed") is None else np.array(parts["allowed"], dtype=object)
                return Completion(**parts | {"allowed": allowed, "routes": tuple(parts.get("routes", ()))})
            case [("__prompt__", parts)]:
                return Prompt(**parts | {"images": tuple(parts.get("images", ()))})
            case [("__sample__", parts)]:
                forks = tuple(Fork(start, ids, *map(tuple, images)) for start, ids, *images in parts["forks"])
                return Sample(**parts | {"rewards": tuple(parts["rewards"]), "forks": forks})
            case [("__transcript__", parts)]:
                return Transcript(**parts | {"turns": [Turn(*turn) for turn in parts["turns"]]})
            case [(tag, parts)] if tag in _RECORDS:
                return _RECORDS[tag](**parts)
        return value

    stored = json.loads((folder / STATE_FILE).read_text(encoding="utf-8"), object_hook=decode)
    if stored["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{folder} has format version {stored['format_version']}, and this Umbel reads up to {FORMAT_VERSION}. "
            "Upgrade Umbel."
        )
    return from_format_1(stored["progress"]) if stored["format_version"] == 1 else (stored["shape"], stored["state"])
