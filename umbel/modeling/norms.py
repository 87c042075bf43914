"""A leaner backward pass for the RMS norm that Llama, Qwen, Mistral and many others share."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from umbel.utils.models import replaced_forwards


def lean_norms(model: nn.Module) -> AbstractContextManager[None]:
    """Meanwhile, on a CPU, such a norm saves only its input. Left to autograd, it saves three times as much."""
    norms = [module for module in model.modules() if _is_llama_norm(module) and module.weight.device.type == "cpu"]
    return replaced_forwards(norms, lambda norm: partial(_forward, norm))


def _is_llama_norm(module: nn.Module) -> bool:
    """transformers gives each model a class of its own, with a copy of the same code."""
    return _instructions(type(module).forward) == _instructions(LlamaRMSNorm.forward)


def _instructions(function: Callable[..., Any]) -> tuple[Any, ...] | None:
    code = getattr(function, "__code__", None)
    return code and (code.co_code, code.co_names, code.co_consts)


def _forward(norm: nn.Module, hidden_states: Tensor) -> Tensor:
    return _Norm.apply(hidden_states, norm.weight, norm)


class _Norm(torch.autograd.Function):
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
