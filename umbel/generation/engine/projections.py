"""Fused projections for decoding, where a kernel launch costs more than its arithmetic.

Linear layers that read the same input, such as Q, K and V, run as one matrix product. Their LoRA adapters take two more
products for the whole group. The adapters are never merged into the weights, because bf16 would round small updates
away.
"""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from umbel.modeling.layers import decoder_layers
from umbel.modeling.probe import own_logits, probe_sequences
from umbel.utils.models import overridden_forwards, own_forward

# Each entry is a module class and the names of the children that it calls with the same input, in call order.
SharedInputs: TypeAlias = frozenset[tuple[type, tuple[str, ...]]]


class _Pending(threading.local):
    """The fused outputs that their layers have not returned yet.

    They are global because Dynamo would guard on the identity of an object that the layers share.
    """

    input: Tensor | None = None
    outputs: tuple[Tensor, ...] = ()


_pending = _Pending()
# Maps the address of each fused matrix to its storage, for as long as some weight is a view of that storage.
_JOINED: WeakValueDictionary[tuple[torch.device, int], torch.UntypedStorage] = WeakValueDictionary()


def shared_inputs(model: PreTrainedModel) -> SharedInputs:
    """Run the model once to find out which of its linear layers share an input."""
    calls: defaultdict[tuple[nn.Module, int], list[tuple[str, Tensor]]] = defaultdict(list)

    def record(parent: nn.Module, name: str, _child: nn.Module, args: tuple[Tensor, ...]) -> None:
        if len(args) == 1:
            calls[parent, id(args[0])].append((name, args[0]))  # holding the input keeps its id from being reused

    with ExitStack() as hooks:
        for parent in _parents(model):
            for name, child in parent.named_children():
                if _is_fusable(child):
                    hooks.enter_context(child.register_forward_pre_hook(partial(record, parent, name)))
        own_logits(model, probe_sequences(model)[:1])
    return frozenset((type(parent), tuple(dict(group))) for (parent, _), group in calls.items())


@contextmanager
def fused_projections(twin: PreTrainedModel, source: PreTrainedModel, shared: SharedInputs) -> Iterator[None]:
    """Fuse the projections of `twin` inside this context. `twin` must be the engine's copy of `source`."""
    originals = dict(zip(twin.modules(), source.modules(), strict=True))
    groups = sorted(shared, key=lambda group: (-len(group[1]), group[1]))
    leaders: list[Any] = []
    followers: list[Any] = []
    for parent in _parents(twin):
        children = {name: child for name, child in parent.named_children() if _is_fusable(child)}
        for names in (names for kind, names in groups if kind is type(parent)):
            layers = [children.pop(name) for name in names if name in children]
            if len(layers) > 1 or any(map(_adapters, layers)):
                leaders.append(layers[0])
                leaders[-1].fused = _Fused(layers, [_base(originals[layer]).weight for layer in layers])
                for left, layer in enumerate(reversed(layers[1:]), start=1):
                    followers.append(layer)
                    followers[-1].outputs_left = left
    with overridden_forwards(leaders, _lead), overridden_forwards(followers, _follow):
        yield


class _Fused(nn.Module):
    """A group of linear layers and their adapters as one module, which returns the output of each layer."""

    def __init__(self, layers: Sequence[nn.Module], originals: Sequence[Tensor]) -> None:
        super().__init__()
        bases = list(map(_base, layers))
        weight, bias, down, up = _joined([base.weight for base in bases], originals), None, None, None
        if any(base.bias is not None for base in bases):
            bias = torch.cat([weight.new_zeros(len(each.weight)) if each.bias is None else each.bias for each in bases])
        if downs := [down for layer in layers for down, _ in _adapters(layer)]:
            ups = [torch.cat([_base(each).weight[:, :0], *(up for _, up in _adapters(each))], 1) for each in layers]
            down, up = torch.cat(downs).to(weight.dtype), torch.block_diag(*ups).to(weight.dtype)
        self.sizes, self.weight = tuple(base.out_features for base in bases), nn.Parameter(weight, False)
        self.bias, self.down, self.up = (
            each if each is None else nn.Parameter(each, False) for each in (bias, down, up)
        )

    def forward(self, states: Tensor) -> Sequence[Tensor]:
        states = states.to(self.weight.dtype)
        if self.down is None:
            return F.linear(states, self.weight, self.bias).split(self.sizes, dim=-1)
        base, update = _adapted_linear(states, self.weight, self.bias, self.down, self.up)
        return (base + update).split(self.sizes, dim=-1)


def _lead(layer: Any, states: Tensor) -> Tensor:
    """Run the group's first layer, which computes all the outputs and stores the others for `_follow`."""
    first, *others = layer.fused(states)
    if others:
        _pending.input, _pending.outputs = states, tuple(others)
    return first


def _follow(layer: Any, states: Tensor) -> Tensor:
    """Return this layer's precomputed output. If a hook has changed the input, run the layer by itself instead."""
    is_ready, outputs = states is _pending.input, _pending.outputs
    if layer.outputs_left == 1:
        _pending.input, _pending.outputs = None, ()
    return outputs[-layer.outputs_left] if is_ready else own_forward(layer)(layer, states)


@torch.library.custom_op("umbel::adapted_linear", mutates_args=())
def _adapted_linear(
    states: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the outputs of a linear layer and of its LoRA adapters.

    In a CUDA graph, the adapters run on a parallel branch, which hides most of their time.
    """
    if not (states.is_cuda and torch.cuda.is_current_stream_capturing()):
        return F.linear(states, weight, bias), F.linear(F.linear(states, down), up)
    main, branch = torch.cuda.current_stream(), _branch_stream(states.device)
    branch.wait_stream(main)
    try:
        with torch.cuda.stream(branch):
            update = F.linear(F.linear(states, down), up)
        return F.linear(states, weight, bias), update
    finally:
        main.wait_stream(branch)


@_adapted_linear.register_fake
def _adapted_outputs(states: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    base = states.new_empty(*states.shape[:-1], len(weight))
    return base, torch.empty_like(base)


@cache
def _branch_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)  # Its own priority keeps it apart from the streams that capture.


def _joined(weights: Sequence[Tensor], originals: Sequence[Tensor]) -> Tensor:
    """Concatenate the weights into one matrix, and turn them into views of it so that they are not stored twice.

    A frozen original that shares memory with its weight becomes a view too, so the next rollout can reuse the matrix.
    """
    first, sizes = weights[0], [len(weight) for weight in weights]
    storage = _JOINED.get((first.device, first.data_ptr()))
    if storage is not None and storage.nbytes() == sum(weight.nbytes for weight in weights):
        joined = first.new_empty(0).set_(storage, 0, (sum(sizes), first.size(1)), first.stride())
        if [part.data_ptr() for part in joined.split(sizes)] == [weight.data_ptr() for weight in weights]:
            return joined
    joined = torch.cat(list(weights))
    _JOINED[joined.device, joined.data_ptr()] = joined.untyped_storage()
    for part, weight, original in zip(map(_untied, joined.split(sizes)), weights, originals, strict=True):
        # A weight that is part of a larger buffer, as under DeepSpeed, must stay there.
        if original.is_set_to(weight) and not original.requires_grad and original.numel() == _storage_size(original):
            original.data = part
        weight.data = part
    return joined


def _untied(view: Tensor) -> Tensor:
    """Wrap a view's memory in a separate storage, because Accelerate saves only one weight per shared storage."""
    start = int(view.storage_offset()) * view.itemsize
    return view.new_empty(0).set_(view.untyped_storage()[start : start + view.nbytes], 0, view.shape, view.stride())


def _storage_size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.itemsize


def _parents(model: PreTrainedModel) -> list[nn.Module]:
    """Return the modules inside the decoder layers, except for those that belong to an adapter."""
    modules = [module for layer in decoder_layers(model) for module in layer.modules()]
    adapted = {inner for module in modules if _base(module) is not module for inner in module.modules()}
    return [module for module in modules if module not in adapted]


def _is_fusable(layer: Any) -> bool:
    """Return whether `layer` is an unmodified `nn.Linear`, with or without plain LoRA."""
    base = _base(layer)
    is_lora = (type(layer).__module__, type(layer).__name__) == ("peft.tuners.lora.layer", "Linear")
    is_plain = layer is base or (is_lora and not (layer.merged or layer.lora_variant or any(layer.lora_bias.values())))
    is_replaced = "forward" in vars(layer) or "forward" in vars(base)
    return is_plain and type(base) is nn.Linear and type(base.weight) is nn.Parameter and not is_replaced


def _base(layer: nn.Module) -> Any:
    return getattr(layer, "base_layer", layer)


def _adapters(layer: Any) -> list[tuple[Tensor, Tensor]]:
    """Return the A and B matrices of each active adapter, with the adapter's scale folded into B."""
    if _base(layer) is layer or layer.disable_adapters:
        return []
    names = [name for name in layer.active_adapters if name in layer.lora_A]
    return [(layer.lora_A[name].weight, layer.lora_B[name].weight.float() * layer.scaling[name]) for name in names]
