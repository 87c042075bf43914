"""Linear layers for a few rows at a time, which is what decoding asks of them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from umbel.utils.models import compute_dtype


@contextmanager
def prepacked_linears(model: nn.Module, rows: int) -> Iterator[None]:
    """In bf16, a CPU rearranges a weight for every product, which for few rows costs as much as the product does.

    Meanwhile, each plain linear layer uses a copy that was cast and rearranged once.
    """
    layers = [layer for layer in model.modules() if _gains(layer)]
    try:
        for layer in layers:
            vars(layer)["forward"] = _prepacked(layer, rows)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _gains(layer: nn.Module) -> bool:
    if type(layer) is not nn.Linear or "forward" in vars(layer) or type(layer.weight) is not nn.Parameter:
        return False
    is_suited = layer.weight.device.type == "cpu" and compute_dtype(layer.weight) == torch.bfloat16
    return is_suited and torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _prepacked(layer: nn.Module, rows: int) -> Callable[[Tensor], Tensor]:
    assert isinstance(layer, nn.Linear)
    weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach().bfloat16(), rows)
    bias = None if layer.bias is None else layer.bias.detach().bfloat16()
    product = torch.ops.mkldnn._linear_pointwise.default

    def forward(states: Tensor) -> Tensor:
        if not states.numel():  # as when a hook stands in for the output head
            return states.new_empty(*states.shape[:-1], layer.out_features)
        return product(states.bfloat16(), weight, bias, "none", [], "")

    return forward
