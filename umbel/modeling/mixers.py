"""Adapters for mixers, which are layers that mix tokens with a short convolution or a scan.

There is one adapter per kind of operation, and no model needs its own. transformers copies the same few functions into
every such model's module, under the same names. A mixer runs its own `forward` with those names bound to the adapters
in this module. The adapters call the model's own functions, so they use the kernels of flash-linear-attention,
causal-conv1d and mamba-ssm wherever those are installed.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

from umbel.kernels.recurrent import Recurrence, Scan
from umbel.utils.models import own_forward

Scope = dict[str, Any]


def mixers(model: PreTrainedModel) -> list[nn.Module]:
    return [module for module in model.get_decoder().modules() if _is_mixer(own_forward(module))]


def run_mixer(mixer: nn.Module, recurrence: Recurrence, *args: Any, **keywords: Any) -> Any:
    own = inspect.unwrap(own_forward(mixer))
    adapted = {name: partial(adapter, own.__globals__, recurrence) for name, adapter in _ADAPTERS.items()}
    forward = FunctionType(own.__code__, own.__globals__ | adapted, None, own.__defaults__, own.__closure__)
    forward.__kwdefaults__ = own.__kwdefaults__
    return forward(mixer, *args, **keywords)


@cache
def _is_mixer(forward: Callable[..., Any]) -> bool:
    code = getattr(inspect.unwrap(forward), "__code__", None)
    return code is not None and not _ADAPTERS.keys().isdisjoint(code.co_names)


def _convolution(
    scope: Scope,
    recurrence: Recurrence,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    def convolve(row: Tensor) -> Tensor:
        options = {"dilation": dilation} if dilation > 1 else {}
        return scope["causal_conv1d_fn"](row, weight, bias, activation=activation, **options)

    return recurrence.convolve(states, (weight.size(-1) - 1) * dilation, convolve)


def _convolution_layer(
    scope: Scope, recurrence: Recurrence, layer: nn.Conv1d, states: Tensor, _cache: None, _number: int, **options: Any
) -> Tensor:
    return _convolution(scope, recurrence, states, layer.weight.squeeze(1), layer.bias, **options)


def _delta_rule(
    names: tuple[str, str],
    scope: Scope,
    recurrence: Recurrence,
    *states: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """Adapt a delta rule scan. `names` are the names of the model's chunked function and its single-token function."""

    def run(name: str, inputs: Sequence[Tensor], first: Tensor | None) -> tuple[Tensor, Tensor]:
        *own, decay, rate = inputs
        options = {"output_final_state": True, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
        return scope[name](*own, g=decay, beta=rate, initial_state=first, **options)

    return recurrence.scan([*states, g, beta], Scan(partial(run, names[0]), partial(run, names[1]))), None


def _mamba2(
    scope: Scope,
    recurrence: Recurrence,
    states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor,
    dt_bias: Tensor,
    dt_limit: Sequence[float] = (0.0, torch.inf),
    **_: Any,
) -> Tensor:
    def chunked(inputs: Sequence[Tensor], first: Tensor | None) -> tuple[Tensor, Tensor]:
        x, steps, b, c = inputs
        size = min(chunk_size, max(1 << (x.size(1) - 1).bit_length(), 16))
        options = {"chunk_size": size, "initial_states": first, "return_final_states": True}
        return scope["mamba2_chunk_scan"](x, steps, A, b, c, **options)

    def step(inputs: Sequence[Tensor], first: Tensor | None) -> tuple[Tensor, Tensor]:
        x, steps, b, c = (each[:, 0].float() for each in inputs)
        b, c = (each[:, :, None].expand(-1, -1, len(A) // b.size(1), -1).flatten(1, 2)[:, :, None] for each in (b, c))
        state = (x * steps[..., None])[..., None] * b
        state = state if first is None else state.addcmul_(first, (steps * A).exp()[..., None, None])
        return (state * c).sum(-1)[:, None], state

    # Compute the step sizes before padding, so that padded tokens have a step size of zero.
    steps = F.softplus(dt.float() + dt_bias).clamp(*dt_limit)
    return recurrence.scan([states, steps, B, C], Scan(chunked, step)) + states * D[:, None]


def _mamba2_layer(
    scope: Scope,
    recurrence: Recurrence,
    layer: Any,
    states: Tensor,
    B: Tensor,
    C: Tensor,
    dt: Tensor,
    *_: Any,
    **__: Any,
) -> Tensor:
    B, C = (each.unflatten(-1, (layer.n_groups, -1)) for each in (B, C))
    settings = layer.chunk_size, layer.D, layer.dt_bias, layer.time_step_limit
    heads = states.unflatten(-1, (layer.num_heads, -1))
    return _mamba2(scope, recurrence, heads, dt, -layer.A_log.float().exp(), B, C, *settings).flatten(2)


_ADAPTERS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "causal_conv1d_forward": _convolution_layer,
    "torch_chunk_gated_delta_rule": partial(
        _delta_rule, ("torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule")
    ),
    "chunk_kimi_delta_attention": partial(
        _delta_rule, ("chunk_kimi_delta_attention", "recurrent_kimi_delta_attention")
    ),
    "mamba2_chunk_scan": _mamba2,
    "mamba2_scan_forward": _mamba2_layer,
    "mamba2_split_conv1d_scan_combined": lambda *_, **__: None,  # None makes the layer use its unfused path
}
