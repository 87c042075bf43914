"""The start-up checks of compiled layers and of tiled MLPs."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from umbel.kernels.attention import TreeAttention
from umbel.kernels.tree_plain import BlockAttention
from umbel.modeling.attention import Routed, declared_sights, routed_attention
from umbel.modeling.experts import experts_in, pinned_experts
from umbel.modeling.fast_paths import refuse_eager
from umbel.modeling.layers import compiled_layers, decoder_layers, set_checkpointing
from umbel.modeling.layout import TreeLayout
from umbel.modeling.probe import (
    MODEL_HALF_TOLERANCE,
    UnsupportedModelError,
    jittered,
    own_logits,
    probe_sequences,
    require_same_logits,
    require_same_values,
    run_probe,
)
from umbel.modeling.routers import controlled_routers, force_experts, routers_in
from umbel.modeling.routing import Routing
from umbel.modeling.target import Target
from umbel.modeling.tiling import tiled_mlps
from umbel.modeling.traits import context_length
from umbel.types import Sequence
from umbel.utils.models import disable_dropout, dropout_rates, vocabulary_size

Call = tuple[tuple[Any, ...], dict[str, Any]]

# The compiler tunes its kernels for the first length that it sees, so on a GPU that must be a realistic one.
_CPU_CHECK_SEQUENCES, _ACCELERATOR_CHECK_SEQUENCES = 3, 37


def check_tiled_mlps(model: PreTrainedModel) -> None:
    """Compare the logits with tiled MLPs with the model's own. They differ if an MLP mixes tokens."""

    def probe(model: PreTrainedModel) -> None:
        sequences = probe_sequences(model)[-1:]
        with tiled_mlps(decoder_layers(model)):
            tiled = own_logits(model, sequences)
        require_same_logits(model, tiled, own_logits(model, sequences))

    run_probe(model, probe)


def check_compiled_layers(
    model: PreTrainedModel,
    target: Target,
    kernel: type[TreeAttention],
    trains: bool,
    routing: Routing | None = None,
    tiles: bool = False,
) -> None:
    """Compare compiled and eager results for one layer of each kind, on the run's device and in its dtype and mode.

    The check runs on copies of the layers, because the model may still be on the host, waiting to be sharded. With
    `routing`, both results come from forced routes.
    """
    sequences = _check_sequences(model, target)
    layout = partial(TreeLayout, sequences, kernel=kernel, sights=declared_sights(model))
    routed = layout(target.device).routed()

    kinds = {type(router): index for router, index in routers_in(model).items() if routing}

    def placed(tensor: Tensor) -> Tensor:
        casts = target.casts_weights and target.precision and tensor.is_floating_point()
        return tensor.to(target.device, target.precision if casts else None)

    try:
        for layer, call in run_probe(model, partial(_first_calls, layout=layout, target=target)):
            layer.to(target.device, target.precision if target.casts_weights else None).train(trains)
            args, keywords = tree_map_only(Tensor, placed, call)
            keywords = {name: routed if isinstance(value, Routed) else value for name, value in keywords.items()}
            routers = {each: kinds[type(each)] for each in layer.modules() if type(each) in kinds}
            with pinned_experts(experts_in(layer)), controlled_routers(routers):
                if routing:
                    route = routing.example(len(routed.positions), target.device)
                    force_experts(routers, [route] * len(routers), routing.experts)
                _compare(layer, (args, keywords), target, target.precision or model.dtype, tiles)
    except torch.OutOfMemoryError as error:
        raise UnsupportedModelError("there was no memory to run the start-up check on a copy of a layer") from error


def _compare(layer: Any, call: Call, target: Target, dtype: torch.dtype, tiles: bool) -> None:
    @contextmanager
    def compiled() -> Iterator[None]:
        assert target.compiler
        with (
            compiled_layers([layer], target.compiler, refuse_eager),
            tiled_mlps([layer], target.compiler) if tiles else nullcontext(),
        ):
            yield

    def results(context: AbstractContextManager[None]) -> list[Tensor]:
        with context:
            return _results(layer, call, target)

    set_checkpointing(layer, target.checkpoints)
    if layer.training and dropout_rates(layer):  # compiled dropout draws different masks, so only check that it runs
        results(compiled())
        disable_dropout(layer)
    fast, expected = results(compiled()), _results(layer, call, target)
    require_same_values(fast, expected, dtype, MODEL_HALF_TOLERANCE, noisy=lambda: results(jittered(layer)))


def _kind(layer: nn.Module) -> tuple[type, ...]:
    """Return the types of the layer and of its children, because a hybrid model's layers differ only in the latter."""
    return type(layer), *map(type, layer.children())


def _check_sequences(model: PreTrainedModel, target: Target) -> list[Sequence]:
    count = _CPU_CHECK_SEQUENCES if target.device.type == "cpu" else _ACCELERATOR_CHECK_SEQUENCES
    length, vocabulary = min(context_length(model) or 131, 131), vocabulary_size(model)
    rows = torch.randint(vocabulary // 8, vocabulary // 2, (count, length), device="cpu").tolist()
    return [Sequence(rows[0][:5], row[5:]) for row in rows]


class _AllSeen(Exception):
    pass


def _first_calls(
    model: PreTrainedModel, layout: Callable[[torch.device], TreeLayout], target: Target
) -> list[tuple[nn.Module, Call]]:
    """Return a copy of the first layer of each kind, and the arguments that the model calls it with."""
    layers = decoder_layers(model)
    calls: dict[tuple[type, ...], tuple[nn.Module, Any]] = {}

    def record(layer: nn.Module, *call: Any) -> None:
        calls.setdefault(_kind(layer), (layer, call))
        if calls.keys() == set(map(_kind, layers)):
            raise _AllSeen

    with routed_attention(model):
        with ExitStack() as hooks, suppress(_AllSeen), target.autocast():
            for layer in layers:
                hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
            row = layout(model.device)
            model(**row.inputs(BlockAttention(row.tree, model.device)))
        if not calls:
            raise UnsupportedModelError("none of its layers ran")
        return [(copy.deepcopy(layer), call) for layer, call in calls.values()]  # the copies keep the routed config


def _results(layer: nn.Module, call: Call, target: Target) -> list[Tensor]:
    """Return the output, and in training mode also the gradients of the input and of the weights."""
    (hidden, *args), keywords = call
    with torch.set_grad_enabled(layer.training), target.autocast():
        hidden = hidden.detach().requires_grad_(layer.training).clone()
        output = layer(hidden, *args, **keywords)
    output = output[0] if isinstance(output, tuple) else output
    if not layer.training:
        return [output]
    upstream = torch.arange(output.numel(), device=output.device).remainder(7).sub(3).view_as(output).to(output.dtype)
    inputs = [hidden, *(each for each in layer.parameters() if each.requires_grad)]
    d_hidden, *d_weights = torch.autograd.grad(output, inputs, upstream, materialize_grads=True)
    return [output.detach(), d_hidden, *([torch.cat([each.flatten() for each in d_weights])] if d_weights else [])]
