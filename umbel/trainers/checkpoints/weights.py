"""Loading a checkpoint's weights, including weights that are stored under other names than the model's own.

Earlier releases loaded some multimodal models as their text-only class. Their checkpoints use the weight names of that
class, and their optimizer states lack the vision tower.
"""

import copy
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors import safe_open
from torch import nn
from transformers import PreTrainedModel

from umbel.learning.adapters import names_text_class
from umbel.modeling.own_heads import is_own_head
from umbel.modeling.towers import is_composite
from umbel.saving.adapters import load_doubled_adapter
from umbel.utils.models import base_model, load_causal_lm
from umbel.utils.seeds import seeded


def is_text_only(checkpoint: Path, model: nn.Module) -> bool:
    if not is_composite(model):
        return False
    if (path := checkpoint / "adapter_model.safetensors").exists():
        with safe_open(path, "pt") as file:
            keys = file.keys()
        return names_text_class(keys) and not names_text_class(name for name, _ in model.named_parameters())
    config = base_model(model).config
    stored = json.loads(path.read_bytes()) if (path := checkpoint / "config.json").exists() else {}
    return config.model_type != stored.get("model_type") == config.get_text_config().model_type


@contextmanager
def as_text_class(model: nn.Module) -> Iterator[None]:
    """Give `model` the modules and names of its text-only class within this block, so that any loader matches them."""
    base = base_model(model)
    children = dict(base.named_children())
    decoder, head = base.get_decoder(), base.get_output_embeddings()
    view = dict(decoder.named_children()) if head in decoder.children() else {"model": decoder, "lm_head": head}
    view |= {name: child for name, child in children.items() if is_own_head(f"{name}.")}
    _replace_children(base, children, view)
    try:
        yield
    finally:
        _replace_children(base, view, children)


def names_from_text_class(model: nn.Module) -> dict[str, str]:
    """Map the name of each parameter in the text-only class to its name in `model`."""
    names = {each: name for name, each in model.named_parameters()}
    with as_text_class(model):
        return {name: names[each] for name, each in model.named_parameters()}


def load_text_weights(model: nn.Module, checkpoint: Path) -> None:
    """Load a text-only checkpoint into an unsharded model without an adapter.

    Loading it through the text-only class undoes any renaming of weights that happened in saving.
    """
    with seeded(0):  # Loading may draw random numbers.
        stored = load_causal_lm(str(checkpoint), {}, base_model(model).dtype)
    with as_text_class(model):
        model.load_state_dict(stored.state_dict(), strict=False)  # The user's own heads are stored in a separate file.


def _replace_children(parent: nn.Module, old: dict[str, nn.Module], new: dict[str, nn.Module]) -> None:
    for name in old:
        delattr(parent, name)
    for name, child in new.items():
        parent.add_module(name, child)


def load_weights(model: nn.Module, checkpoint: Path, load: Callable[[], None], is_plain: bool) -> None:
    """Load a checkpoint's weights with Trainer's `load`, unless that would skip some because of their names.

    `is_plain` means that neither FSDP2 nor DeepSpeed has wrapped the model.
    """
    frozen = [each for each in model.parameters() if not each.requires_grad]
    if not is_text_only(checkpoint, model):
        if not (is_plain and (load_doubled_adapter(model, checkpoint) or _load_renamed(model, checkpoint))):
            load()
    elif is_plain and not hasattr(model, "peft_config"):
        load_text_weights(model, checkpoint)
    else:
        with as_text_class(model):
            load()
    for parameter in frozen:  # PEFT unfreezes all the parameters of an adapter that it loads.
        parameter.requires_grad_(False)


def _load_renamed(model: nn.Module, checkpoint: Path) -> bool:
    """Load a checkpoint in which transformers has renamed weights, such as fused experts.

    Return False, without loading, if it has no such weights.
    """
    if not isinstance(model, PreTrainedModel):
        return False
    stored = set()
    for path in checkpoint.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            stored.update(file.keys())
    if stored <= model.state_dict().keys():
        return False
    with seeded(0):  # Loading may draw random numbers.
        loaded = type(model).from_pretrained(checkpoint, config=copy.deepcopy(model.config), dtype=model.dtype)
    model.load_state_dict(loaded.state_dict(), strict=False)  # The user's own heads are stored in a separate file.
    return True
