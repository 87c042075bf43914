"""Linear layers for a few rows at a time, which is what decoding asks of them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

from umbel.utils.models import replaced_forwards
from umbel.utils.tensors import compute_dtype


def prepacked_linears(model: nn.Module, rows: int) -> AbstractContextManager[None]:
    """A CPU rearranges a weight for every product, which for few rows can cost as much as the product does.

    Meanwhile, each plain linear layer uses a copy that was cast and rearranged once.
    """
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear and _gains(layer.weight)]
    return replaced_forwards(layers, partial(_prepacked, rows=rows, packed={}))


def _gains(weight: Tensor) -> bool:
    if type(weight) is not nn.Parameter or weight.device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    dtype = compute_dtype(weight)
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _prepacked(layer: nn.Linear, rows: int, packed: dict[tuple[int, torch.Size], Tensor]) -> Callable[[Tensor], Tensor]:
    dtype = compute_dtype(layer.weight)
    if (key := (layer.weight.data_ptr(), layer.weight.shape)) not in packed:  # a stand-in's layers share weights
        packed[key] = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach().to(dtype), rows)
    weight = packed[key]
    bias = None if layer.bias is None else layer.bias.detach().to(dtype)
    product = torch.ops.mkldnn._linear_pointwise.default

    def forward(states: Tensor) -> Tensor:
        if not states.numel():  # as when a hook stands in for the output head
            return states.new_empty(*states.shape[:-1], layer.out_features)
        return product(states.to(dtype), weight, bias, "none", [], "")

    return forward
