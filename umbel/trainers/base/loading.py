"""Loading a checkpoint's weights, also those that are stored under other names than the model's own."""

import copy
from collections.abc import Callable
from pathlib import Path

from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel

from umbel.saving.adapters import load_doubled_adapter
from umbel.trainers.base.text_only import as_text_class, is_text_only, load_text_weights
from umbel.utils.seeds import seeded


def load_weights(model: nn.Module, checkpoint: Path, load: Callable[[], None], is_plain: bool) -> None:
    """By Trainer's `load`, unless that would pass over weights. `is_plain` says that no engine holds the model."""
    frozen = [each for each in model.parameters() if not each.requires_grad]
    if not is_text_only(checkpoint, model):
        if not (is_plain and (load_doubled_adapter(model, checkpoint) or _load_renamed(model, checkpoint))):
            load()
    elif is_plain and not hasattr(model, "peft_config"):
        load_text_weights(model, checkpoint)
    else:
        with as_text_class(model):
            load()
    for parameter in frozen:  # PEFT thaws the whole of an adapter that it loads
        parameter.requires_grad_(False)


def _load_renamed(model: nn.Module, checkpoint: Path) -> bool:
    """transformers renames some weights in saving, such as fused experts. Return whether there were any."""
    if not isinstance(model, PreTrainedModel):
        return False
    stored = set()
    for path in checkpoint.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            stored.update(file.keys())
    if stored <= model.state_dict().keys():
        return False
    with seeded(0):  # loading may draw numbers
        loaded = type(model).from_pretrained(checkpoint, config=copy.deepcopy(model.config), dtype=model.dtype)
    model.load_state_dict(loaded.state_dict(), strict=False)  # heads of the user's own have a file of their own
    return True
