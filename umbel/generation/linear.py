"""Prepacked weights for linear layers on a CPU, which speed up the small batches of decoding."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import torch
from torch import Tensor, nn

from umbel.utils.models import replaced_forwards
from umbel.utils.tensors import compute_dtype


def prepacked_linears(model: nn.Module, rows: int) -> AbstractContextManager[None]:
    """Return a context in which each plain linear layer on a CPU uses a weight that was cast and reordered once.

    Otherwise the CPU backend reorders the weight for every matrix product. With few rows, that can cost as much as the
    product itself. `rows` is the batch size to optimize the layout for.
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
    if (key := (layer.weight.data_ptr(), layer.weight.shape)) not in packed:  # stand-in layers share weights
        packed[key] = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach().to(dtype), rows)
    weight = packed[key]
    bias = None if layer.bias is None else layer.bias.detach().to(dtype)
    product = torch.ops.mkldnn._linear_pointwise.default

    def forward(states: Tensor) -> Tensor:
        if not states.numel():  # `replaced_head` calls the output head with no tokens
            return states.new_empty(*states.shape[:-1], layer.out_features)
        return product(states.to(dtype), weight, bias, "none", [], "")

    return forward
