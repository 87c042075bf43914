"""Memory-efficient backward passes for the RMS norm and gated MLP that Llama, Qwen, Mistral and many others share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from umbel.utils.models import replaced_forwards

Forward = Callable[..., Any]

_EXAMPLE = torch.linspace(-90, 60, 16, dtype=torch.float32, device="cpu")


@contextmanager
def lean_layers(model: nn.Module) -> Iterator[None]:
    """Within this context, make RMS norms and gated MLPs on a CPU save fewer activations. Outputs do not change."""
    modules = list(model.modules())
    norms = [each for each in modules if _is_rms_norm(type(each).forward) and _is_on_cpu(each)]
    mlps = [each for each in modules if _is_gated_mlp(type(each).forward) and _has_silu(each) and _is_on_cpu(each)]
    with (
        replaced_forwards(norms, lambda norm: partial(_norm_forward, norm)),
        replaced_forwards(mlps, lambda mlp: partial(_mlp_forward, mlp)),
    ):
        yield


@cache
def _is_rms_norm(forward: Forward) -> bool:
    norm = SimpleNamespace(weight=_EXAMPLE.cos(), variance_epsilon=9.0)
    expected = F.rms_norm(_EXAMPLE, _EXAMPLE.shape, norm.weight, norm.variance_epsilon)
    return _has_code_of(forward, LlamaRMSNorm.forward) and _computes(forward, norm, expected)


@cache
def _is_gated_mlp(forward: Forward) -> bool:
    mlp = SimpleNamespace(gate_proj=torch.neg, up_proj=torch.square, down_proj=torch.asinh, act_fn=F.silu)
    return _has_code_of(forward, LlamaMLP.forward) and _computes(forward, mlp, _mlp_forward(mlp, _EXAMPLE))


def _has_code_of(forward: Forward, known: Forward) -> bool:
    """Return whether two functions have the same bytecode. transformers copies this code into each model's classes."""
    ours, theirs = (getattr(each, "__code__", None) for each in (forward, known))
    parts = attrgetter("co_code", "co_names", "co_consts")
    return ours is not None and theirs is not None and parts(ours) == parts(theirs)


def _computes(forward: Forward, stand_in: SimpleNamespace, expected: Tensor) -> bool:
    """Return whether `forward` computes `expected`, in case the code has been patched or has changed upstream."""
    try:
        return torch.allclose(forward(stand_in, _EXAMPLE.clone()), expected)
    except Exception:  # code that needs anything more than the stand-in has is not the expected code
        return False


def _has_silu(mlp: nn.Module) -> bool:
    return type(mlp.act_fn) is SiLUActivation


def _is_on_cpu(module: nn.Module) -> bool:
    return all(parameter.device.type == "cpu" for parameter in module.parameters())


def _norm_forward(norm: nn.Module, hidden_states: Tensor) -> Tensor:
    return _Norm.apply(hidden_states, norm.weight, norm)


def _mlp_forward(mlp: Any, x: Tensor) -> Tensor:
    return mlp.down_proj(_Gate.apply(mlp.gate_proj(x), mlp.up_proj(x)))


class _Norm(torch.autograd.Function):
    """An RMS norm that saves only its input for the backward pass. Autograd would save three times as much."""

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
        precision = torch.promote_types(states.dtype, torch.float32)
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True, dtype=precision)
        scale = (length.square() / width + ctx.epsilon).rsqrt().to(d_output.dtype)
        normalized = states * scale
        products = d_output * normalized
        with torch.autocast("cpu", enabled=False):
            along = (products @ weight).unsqueeze(-1)
        d_states = (d_output * weight).addcmul_(normalized, along, value=-1 / width).mul_(scale)
        return d_states, products.reshape(-1, width).sum(0) if ctx.needs_input_grad[1] else None, None


class _Gate(torch.autograd.Function):
    """The product `silu(gate) * up`, whose backward pass recomputes the activation instead of saving it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(d_output * up, gate), F.silu(gate).mul_(d_output)
