"""Compiling a model one layer at a time. All layers of a class share the compiled code."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import GradientCheckpointingLayer, PreTrainedModel

from umbel.kernels.attention import TreeAttention
from umbel.kernels.compiler import Compiler
from umbel.modeling.attention import Routed, routed_attention
from umbel.modeling.fast_paths import Obstacle
from umbel.modeling.layout import TreeLayout
from umbel.modeling.probe import MODEL_HALF_TOLERANCE, UnsupportedModelError, require_same_values, run_probe
from umbel.modeling.target import Target
from umbel.modeling.traits import context_length
from umbel.types import TokenPair
from umbel.utils.models import dropout_rates, replaced_forwards, vocabulary_size

Call = tuple[tuple[Any, ...], dict[str, Any]]

# The compiler tunes its kernels for the first length that it sees, so on a GPU that must be a realistic one.
_CPU_TRIAL_SEQUENCES, _ACCELERATOR_TRIAL_SEQUENCES = 3, 37


def compiled_layers(model: PreTrainedModel, compiler: Compiler) -> AbstractContextManager[None]:
    """Checkpointed layers run again in the backward pass, so keep this open for that too."""
    return replaced_forwards(_layers(model), lambda layer: partial(compiler(type(layer).forward), layer))


def why_not_compile(model: PreTrainedModel, target: Target) -> str | None:
    if reason := target.without_compiler():
        return reason
    if getattr(model, "is_quantized", False):
        return Obstacle("the weights are quantised")
    if not any("forward" not in vars(layer) for layer in _layers(model)):
        return Obstacle("the model's layers are not transformers' own, or their `forward` has been replaced")
    return None


def prove_compiled_layers(model: PreTrainedModel, target: Target, kernel: type[TreeAttention], trains: bool) -> None:
    """On a copy of one layer of each class, since the model may be waiting on the host to be sharded."""
    try:
        _compare_layers(model, target, kernel, trains)
    except torch.OutOfMemoryError as error:
        raise UnsupportedModelError("there was no memory for a trial on a copy of a layer") from error


def _compare_layers(model: PreTrainedModel, target: Target, kernel: type[TreeAttention], trains: bool) -> None:
    assert target.compiler
    pairs = _trial_pairs(model, target)
    routed = TreeLayout(pairs, target.device, kernel).routed()
    dtype = target.precision or model.dtype

    def placed(tensor: Tensor) -> Tensor:
        casts = target.casts_weights and target.precision and tensor.is_floating_point()
        return tensor.to(target.device, target.precision if casts else None)

    for layer, call in run_probe(model, partial(_first_calls, pairs=pairs, target=target)):
        layer.to(target.device, target.precision if target.casts_weights else None)
        layer.train(trains and not dropout_rates(layer))
        args, keywords = tree_map_only(Tensor, placed, call)
        call = args, {name: routed if isinstance(value, Routed) else value for name, value in keywords.items()}
        plain = type(layer).forward
        fast, expected = (_results(each, layer, call, target, trains) for each in (target.compiler(plain), plain))
        require_same_values(fast, expected, dtype, MODEL_HALF_TOLERANCE)


def _layers(model: PreTrainedModel) -> list[nn.Module]:
    """Those of a vision tower are left as they are."""
    return [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]


def _kind(layer: nn.Module) -> tuple[type, ...]:
    """A hybrid model's layers are of one class, with different parts."""
    return type(layer), *map(type, layer.children())


def _trial_pairs(model: PreTrainedModel, target: Target) -> list[TokenPair]:
    count = _CPU_TRIAL_SEQUENCES if target.device.type == "cpu" else _ACCELERATOR_TRIAL_SEQUENCES
    length, vocabulary = min(context_length(model) or 131, 131), vocabulary_size(model)
    rows = torch.randint(vocabulary // 8, vocabulary // 2, (count, length), device="cpu").tolist()
    return [TokenPair(tuple(rows[0][:5]), tuple(row[5:])) for row in rows]


class _AllSeen(Exception):
    pass


def _first_calls(model: PreTrainedModel, pairs: list[TokenPair], target: Target) -> list[tuple[nn.Module, Call]]:
    """A copy of the first layer of each kind, and what the model calls it with."""
    layers = _layers(model)
    calls: dict[tuple[type, ...], tuple[nn.Module, Any]] = {}

    def record(layer: nn.Module, *call: Any) -> None:
        calls.setdefault(_kind(layer), (layer, call))
        if calls.keys() == set(map(_kind, layers)):
            raise _AllSeen

    with routed_attention(model):
        with ExitStack() as hooks, suppress(_AllSeen), target.autocast():
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
            model(**TreeLayout(pairs, model.device).inputs())
        if not calls:
            raise UnsupportedModelError("none of its layers ran")
        return [(copy.deepcopy(layer), call) for layer, call in calls.values()]  # with the config as it is routed


def _results(forward: Callable[..., Any], layer: nn.Module, call: Call, target: Target, trains: bool) -> list[Tensor]:
    """The output, and if the layer `trains`, the gradients of its input and of its weights."""
    (hidden, *args), keywords = call
    with torch.set_grad_enabled(trains), target.autocast():
        hidden = hidden.detach().requires_grad_(trains).clone()
        output = forward(layer, hidden, *args, **keywords)
    output = output[0] if isinstance(output, tuple) else output
    if not trains:
        return [output]
    upstream = torch.arange(output.numel(), device=output.device).remainder(7).sub(3).view_as(output).to(output.dtype)
    inputs = [hidden, *(each for each in layer.parameters() if each.requires_grad)]
    d_hidden, *d_weights = torch.autograd.grad(output, inputs, upstream, materialize_grads=True)
    return [output, d_hidden, *([torch.cat([each.flatten() for each in d_weights])] if d_weights else [])]
