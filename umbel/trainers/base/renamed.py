"""transformers saves some models under other names than their own, such as fused experts one by one."""

import copy
from pathlib import Path

from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel

from umbel.utils.seeds import seeded


def load_renamed_weights(model: nn.Module, checkpoint: Path) -> bool:
    """Trainer would pass over such weights, and keep the ones that it has. Return whether there were any."""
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
