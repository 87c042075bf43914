"""Holding weights until they are sharded. Each rank keeps one slice of each weight, and never the whole model.

A sliced parameter has its full shape and dtype, but no storage. It reads as NaN, so that any accidental use is noticed.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook as on_module
from torch.nn.modules.module import register_module_parameter_registration_hook as on_parameter

_SLICE = "umbel_slice"
# Async loading would read ahead without a bound, and FSDP's RAM-efficient loading would make every rank but the first
# discard its weights.
_LOADING = {"HF_DEACTIVATE_ASYNC_LOAD": "1", "FSDP_CPU_RAM_EFFICIENT_LOADING": "false"}


def is_sliced(tensor: Tensor) -> bool:
    return hasattr(tensor, _SLICE)


def has_slices(model: nn.Module) -> bool:
    return any(map(is_sliced, model.parameters()))


def placeholder(value: Tensor) -> nn.Parameter:
    """Return a parameter with the shape, dtype and attributes of `value`, but without its memory."""
    empty = nn.Parameter(_nan_view(value.shape, value.dtype), value.requires_grad)
    vars(empty).update(vars(value))
    return empty


def sliced(value: Tensor) -> nn.Parameter:
    """Return a placeholder that holds this rank's slice of `value`, which must be the same on every rank.

    If `value` is already sliced, the placeholder shares its slice.
    """
    empty = placeholder(value)
    if not is_sliced(value):
        size = -(-value.numel() // dist.get_world_size())
        own = value.detach().flatten()[size * dist.get_rank() :][:size]
        setattr(empty, _SLICE, torch.zeros(size, dtype=value.dtype))
        getattr(empty, _SLICE)[: len(own)] = own
    return empty


def joined(tensor: Tensor) -> Tensor:
    """All-gather a sliced parameter onto the process group's device. Every rank must call this."""
    accelerator = None if dist.get_backend() == "gloo" else torch.accelerator.current_accelerator(check_available=True)
    own = getattr(tensor, _SLICE).to(accelerator or "cpu")
    every = own.new_empty(dist.get_world_size(), len(own))
    dist.all_gather(list(every), own)
    return every.flatten()[: tensor.numel()].view(tensor.shape)


def cast(parameter: Tensor, dtype: torch.dtype) -> None:
    """Cast a parameter in place, whether it is sliced or whole."""
    if is_sliced(parameter):
        setattr(parameter, _SLICE, getattr(parameter, _SLICE).to(dtype))
    parameter.data = _nan_view(parameter.shape, dtype) if is_sliced(parameter) else parameter.data.to(dtype)


def release(tensor: Tensor) -> None:
    delattr(tensor, _SLICE)


def join_all(model: nn.Module) -> None:
    """Gather the full weights of `model` into CPU memory on every rank, for code that has to read them."""
    for parameter in filter(is_sliced, model.parameters()):
        parameter.data = joined(parameter).cpu()
        release(parameter)


def loading_sliced() -> AbstractContextManager[None]:
    """Make `from_pretrained` keep only this rank's slice of each matrix of a model's layers."""
    return loading_reduced(sliced)


@contextmanager
def loading_reduced(reduce: Callable[[Tensor], nn.Parameter]) -> Iterator[None]:
    """Make `from_pretrained` replace each matrix of a model's layers by a `placeholder`, as soon as it has read it.

    The embeddings and the head stay whole, since tying, resizing and adapters read them.
    """
    in_layers: set[nn.Module] = set()

    def note(parent: nn.Module, _name: str, module: nn.Module | None) -> None:
        if isinstance(parent, nn.ModuleList) and module is not None:
            in_layers.update(each for each in module.modules() if not isinstance(each, nn.Embedding))

    def reduce_parameter(module: nn.Module, _name: str, value: Any) -> nn.Parameter | None:
        is_read = getattr(value, "_is_hf_initialized", False)  # otherwise it still awaits random initialization
        # A tied weight is registered twice.
        is_whole = is_read and module in in_layers and value.ndim > 1 and any(value.stride())
        return reduce(value) if is_whole and value.is_floating_point() else None

    before = {name: os.environ[name] for name in _LOADING if name in os.environ}
    os.environ.update(_LOADING)
    try:
        with on_module(note), on_parameter(reduce_parameter):  # type: ignore[arg-type]
            yield
    finally:
        for name in _LOADING:
            os.environ.pop(name)
        os.environ.update(before)


def _nan_view(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return torch.full((), torch.nan, dtype=dtype).expand(shape)
