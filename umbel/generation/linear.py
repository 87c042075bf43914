"""Linear layers for a few rows at a time, which is what decoding asks of them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

from umbel.utils.models import compute_dtype, replaced_forwards


def prepacked_linears(model: nn.Module, rows: int) -> AbstractContextManager[None]:
    """In bf16, a CPU rearranges a weight for every product, which for few rows costs as much as the product does.

    Meanwhile, each plain linear layer uses a copy that was cast and rearranged once.
    """
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear and _gains(layer.weight)]
    return replaced_forwards(layers, partial(_prepacked, rows=rows))


def _gains(weight: Tensor) -> bool:
    is_suited = type(weight) is nn.Parameter and weight.device.type == "cpu" and compute_dtype(weight) == torch.bfloat16
    return is_suited and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _prepacked(layer: nn.Linear, rows: int) -> Callable[[Tensor], Tensor]:
    weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach().bfloat16(), rows)
    bias = None if layer.bias is None else layer.bias.detach().bfloat16()
    product = torch.ops.mkldnn._linear_pointwise.default

    def forward(states: Tensor) -> Tensor:
        if not states.numel():  # as when a hook stands in for the output head
            return states.new_empty(*states.shape[:-1], layer.out_features)
        return product(states.bfloat16(), weight, bias, "none", [], "")

    return forward
