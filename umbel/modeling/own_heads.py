"""Custom heads, such as a value head. They are submodules of the model, so any distributed backend trains them too."""

from collections.abc import Mapping
from pathlib import Path

from safetensors.torch import load_file
from torch import Tensor, nn

from umbel.modeling.sharding import assign, named_tensors, whole
from umbel.utils.models import base_model

HEADS_FILE = "umbel_heads.safetensors"

_ATTRIBUTE = "umbel_heads"


def attach_heads(model: nn.Module, heads: Mapping[str, nn.Module]) -> None:
    """Add `heads` to the model. `save_pretrained` leaves them out, so that the saved model loads without Umbel."""
    if not isinstance(heads, Mapping) or not all(isinstance(head, nn.Module) for head in heads.values()):
        raise TypeError("`heads` must map names to modules, as in `{'value': torch.nn.Linear(width, 1)}`.")
    embedding = base_model(model).get_input_embeddings().weight
    model.add_module(_ATTRIBUTE, nn.ModuleDict(heads).to(embedding.device))
    if model is base_model(model):
        names = {f"{_ATTRIBUTE}.{name}" for name in _tensors(model)}
        model._keys_to_ignore_on_save = {*(model._keys_to_ignore_on_save or ()), *names}


def own_heads(model: nn.Module) -> Mapping[str, nn.Module]:
    return dict(getattr(model, _ATTRIBUTE, {}).items())


def is_own_head(parameter_name: str) -> bool:
    return parameter_name.startswith(f"{_ATTRIBUTE}.")


def run_head(head: nn.Module, hidden: Tensor) -> Tensor:
    return head(hidden.to(next(head.parameters(), hidden).dtype)).float()


def head_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the contents of `HEADS_FILE`. Under sharding, every rank must call this."""
    return {name: whole(tensor).cpu().contiguous() for name, tensor in _tensors(model).items()}


def load_heads(model: nn.Module, folder: Path) -> None:
    ours = _tensors(model)
    stored = load_file(folder / HEADS_FILE) if (folder / HEADS_FILE).exists() else {}
    if stored.keys() != ours.keys():
        raise ValueError(
            f"{folder} holds the head weights {sorted(stored)}, but this trainer has {sorted(ours)}. Pass the same "
            "`heads`, or pass the folder as `model` and train afresh."
        )
    for name, tensor in ours.items():
        assign(tensor, stored[name].to(tensor.device, tensor.dtype))


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    named = named_tensors(model).items() if own_heads(model) else ()
    return {name.removeprefix(f"{_ATTRIBUTE}."): tensor for name, tensor in named if is_own_head(name)}
