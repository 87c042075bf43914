"""The matrix products of a mixture of experts, in the compute dtype and with a kernel that Umbel chooses.

Autocast does not cover grouped matrix products, and transformers chooses their kernel again for each number of tokens.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.integrations import moe

from umbel.utils.models import overridden_forwards, replaced_attributes
from umbel.utils.tensors import compute_dtype

_WEIGHTS = ("gate_up_proj", "up_proj", "down_proj")


def experts_in(model: nn.Module) -> list[nn.Module]:
    """Return the modules of stacked experts, except those that are quantized or use a kernel that the user chose."""
    return [
        each
        for each in model.modules()
        if hasattr(each, "is_transposed")
        and getattr(getattr(each, "config", None), "_experts_implementation", None) in ("auto", "grouped_mm")
        and all(weight.is_floating_point() and weight.itemsize > 1 for weight in each.parameters())
    ]


def grouped_mm_syncs(device: torch.device, dtype: torch.dtype) -> bool:
    """Return whether a grouped matrix product needs a host sync on this device and in this dtype.

    Only Hopper and data center Blackwell GPUs have a native kernel, and only for bf16. On other GPUs, torch loops over
    the groups on the host.
    """
    return device.type == "cuda" and not (
        dtype == torch.bfloat16 and torch.version.hip is None and torch.cuda.get_device_capability(device)[0] in (9, 10)
    )


@contextmanager
def pinned_experts(modules: list[nn.Module], dense: bool = False) -> Iterator[None]:
    """Within this context, the expert modules use grouped matrix products in the compute dtype.

    Args:
        dense: Whether to run every expert on every token instead. That needs no host sync, and for the few tokens of a
            decoding step it costs little more than reading the weights once.
    """
    # The choice is an attribute, because Dynamo in torch 2.11 would reuse a graph that traced another `forward`.
    with overridden_forwards(modules, _pinned), replaced_attributes(modules, "runs_dense", lambda _: dense):
        yield


class _Cast:
    """A proxy for an experts module that casts its weights in the way that autocast casts a linear layer's."""

    def __init__(self, experts: nn.Module) -> None:
        self._experts = experts

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._experts, name)
        return value.to(compute_dtype(value)) if name in _WEIGHTS else value


class _OpaqueSort(TorchFunctionMode):
    """A mode that hides the sort by expert from Inductor, which would otherwise recompile at 32,767 routed tokens."""

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (
            _sort(*args)
            if function is torch.sort and len(args) == 1 and not kwargs
            else function(*args, **kwargs or {})
        )


@torch.library.custom_op("umbel::sort", mutates_args=())
def _sort(ids: Tensor) -> tuple[Tensor, Tensor]:
    values, order = ids.sort(stable=True)
    return values, order


@_sort.register_fake
def _sorted(ids: Tensor) -> tuple[Tensor, Tensor]:
    return torch.empty_like(ids), torch.empty_like(ids, dtype=torch.int64)


def _pinned(experts: Any, *args: Tensor, **named: Tensor) -> Tensor:
    return _dense(experts, *args, **named) if experts.runs_dense else _grouped(experts, *args, **named)


def _grouped(experts: nn.Module, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
    with _OpaqueSort() if torch.compiler.is_compiling() else nullcontext():
        return moe.grouped_mm_experts_forward(_Cast(experts), hidden_states, *routing, **named)


def _dense(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    def linear(states: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        states = states.to(weight.dtype).expand(len(weight), -1, -1)
        output = torch.bmm(states, weight if experts.is_transposed else weight.mT)
        return output + getattr(experts, f"{name}_bias")[:, None].to(output.dtype) if experts.has_bias else output

    inner = linear(hidden_states, "gate_up_proj" if experts.has_gate else "up_proj")
    activation = experts._apply_gate if experts.has_gate else experts.act_fn
    outputs = linear(activation(inner.flatten(0, 1)).unflatten(0, inner.shape[:2]), "down_proj")
    chosen = outputs[top_k_index, torch.arange(len(top_k_index), device=outputs.device)[:, None]]
    if getattr(experts, "has_post_expert_norm", False):
        chosen = experts._apply_post_expert_norm(chosen.flatten(0, 1), top_k_index.flatten()).view_as(chosen)
    return (chosen * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)
