"""Per-layer compilation of a model. All layers of one class share the compiled code."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer, PreTrainedModel

from umbel.kernels.compiler import Compiler
from umbel.modeling.fast_paths import Obstacle
from umbel.modeling.target import Target
from umbel.utils.models import overridden_forwards, own_forward, replaced_forwards


def decoder_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Return the layers of the language model, without those of a vision tower."""
    return [module for module in model.get_decoder().modules() if isinstance(module, GradientCheckpointingLayer)]


def why_not_compile(model: PreTrainedModel, target: Target) -> str | None:
    if reason := target.without_compiler():
        return reason
    if getattr(model, "is_quantized", False) and not getattr(model, "is_loaded_in_4bit", False):
        return Obstacle("the weights are quantized in a format other than bitsandbytes' 4 bits")
    if not any("forward" not in vars(layer) for layer in decoder_layers(model)):
        return Obstacle("the model's layers are not transformers' own, or their `forward` has been replaced")
    return None


@contextmanager
def compiled_layers(layers: list[nn.Module], compiler: Compiler, on_eager: Callable[[], None]) -> Iterator[None]:
    """Within this context, run `layers` compiled.

    Keep the context open during the backward pass, because checkpointed layers run again there.

    Args:
        on_eager: A function that is called whenever Dynamo runs a layer without compiling it.
    """
    compiler = replace(compiler, specializes_floats=True)
    wrapped = [module for layer in layers for module in layer.modules() if _has_idle_kernel_wrapper(module)]
    with (
        replaced_forwards(layers, partial(_compiled_forward, compiler=compiler, on_eager=on_eager)),
        overridden_forwards(wrapped, _unwrapped_forward),
    ):
        yield


def set_checkpointing(layer: Any, is_on: bool) -> None:
    """Turn gradient checkpointing on or off for one layer, as Trainer does for a whole model when training starts."""
    layer.gradient_checkpointing, layer._gradient_checkpointing_func = is_on, partial(checkpoint, use_reentrant=False)


def keeping_activations(layers: list[Any], has_room: Callable[[], bool]) -> AbstractContextManager[None]:
    """Within this context, a checkpointed layer keeps its activations instead whenever `has_room` returns True."""

    def run(_: Any, checkpointed: Callable[..., Any], function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        return function(*args, **keywords) if has_room() else checkpointed(function, *args, **keywords)

    return wrapped_checkpoints(layers, run)


@contextmanager
def wrapped_checkpoints(layers: list[Any], run: Callable[..., Any]) -> Iterator[None]:
    """Within this context, a layer calls `run(layer, checkpointed, function, *args)` in place of `checkpointed`."""
    originals = {each: each._gradient_checkpointing_func for each in layers if each.gradient_checkpointing}
    try:
        for layer, checkpointed in originals.items():
            layer._gradient_checkpointing_func = partial(run, layer, checkpointed)
        yield
    finally:
        for layer, checkpointed in originals.items():
            layer._gradient_checkpointing_func = checkpointed


def _compiled_forward(layer: Any, compiler: Compiler, on_eager: Callable[[], None]) -> Callable[..., Any]:
    """Return the layer's compiled `forward`, with any gradient checkpointing applied outside the compiled code.

    Newer versions of transformers checkpoint inside `forward`, where Dynamo would fall back to eager execution.
    """
    forward = own = type(layer).forward
    while forward.__code__.co_name == "forward_with_checkpointing":
        forward = forward.__wrapped__
    compiled = partial(compiler(forward, on_eager), layer)

    def checkpointed(*args: Any, **keywords: Any) -> Any:
        if layer.gradient_checkpointing and layer.training and torch.is_grad_enabled():
            return layer._gradient_checkpointing_func(partial(compiled, **keywords), *args)
        return compiled(*args, **keywords)

    return compiled if forward is own else checkpointed


def _unwrapped_forward(module: nn.Module, *args: Any, **keywords: Any) -> Any:
    return own_forward(module).__wrapped__(module, *args, **keywords)


def _has_idle_kernel_wrapper(module: nn.Module) -> bool:
    """Return whether the `kernels` package wraps the module's `forward` although no Hub kernel has been loaded.

    When that wrapper is compiled, it keeps its state in a process-wide variable. A graph break inside the wrapper would
    leave the variable set while other threads run their own models.
    """
    package = getattr(type(module).forward, "__globals__", {}).get("__name__", "").partition(".")[0]
    functions = getattr(module, "_kernel_funcs", {}).values()
    return package == "kernels" and bool(functions) and not any("forward" in vars(each) for each in functions)
