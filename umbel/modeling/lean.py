"""Leaner backward passes for the RMS norm and the gated MLP that Llama, Qwen, Mistral and many others share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from umbel.utils.models import replaced_forwards


@contextmanager
def lean_layers(model: nn.Module) -> Iterator[None]:
    """Meanwhile, on a CPU, these layers give the same values but save less for the backward pass."""
    norms = [each for each in model.modules() if _is_like(each, LlamaRMSNorm)]
    mlps = [each for each in model.modules() if _is_like(each, LlamaMLP) and type(each.act_fn) is SiLUActivation]
    with (
        replaced_forwards(norms, lambda norm: partial(_norm_forward, norm)),
        replaced_forwards(mlps, lambda mlp: partial(_mlp_forward, mlp)),
    ):
        yield


def _is_like(module: nn.Module, kind: type[nn.Module]) -> bool:
    """transformers gives each model a class of its own, with a copy of the same code."""
    has_same_code = _instructions(type(module).forward) == _instructions(kind.forward)
    return has_same_code and all(parameter.device.type == "cpu" for parameter in module.parameters())


def _instructions(function: Callable[..., Any]) -> tuple[Any, ...] | None:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def _norm_forward(norm: nn.Module, hidden_states: Tensor) -> Tensor:
    return _Norm.apply(hidden_states, norm.weight, norm)


def _mlp_forward(mlp: LlamaMLP, x: Tensor) -> Tensor:
    return mlp.down_proj(_Gate.apply(mlp.gate_proj(x), mlp.up_proj(x)))


class _Norm(torch.autograd.Function):
    """Saves its input alone. Left to autograd, it would save three times as much."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, norm: Any) -> Tensor:
        ctx.save_for_backward(states, weight)
        ctx.epsilon = norm.variance_epsilon
        return type(norm).forward(norm, states)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        states, weight = ctx.saved_tensors
        width, weight = states.size(-1), weight.to(d_output.dtype)
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=torch.float32)
        scale = (length.square() / width + ctx.epsilon).rsqrt().to(d_output.dtype)
        normalized = states * scale
        products = d_output * normalized
        with torch.autocast("cpu", enabled=False):
            along = (products @ weight).unsqueeze(-1)
        d_states = (d_output * weight).addcmul_(normalized, along, value=-1 / width).mul_(scale)
        return d_states, products.reshape(-1, width).sum(0) if ctx.needs_input_grad[1] else None, None


class _Gate(torch.autograd.Function):
    """`silu(gate) * up`, which computes the activation again rather than save it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(d_output * up, gate), F.silu(gate).mul_(d_output)
