"""Estimates of a model's memory use from its parameter shapes alone, so the model may be on the meta device."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from umbel.modeling.layers import decoder_layers
from umbel.modeling.tiling import TILES, dense_mlps
from umbel.utils.models import base_model, dropout_rates, is_packed, whole_shape

# Per element that a layer's projections output: the elements saved for the backward pass, and the elements that the
# backward pass allocates. Both were measured on an eager Qwen3 layer. A compiled layer needs fewer.
_SAVED_OUTPUTS, _BACKWARD_OUTPUTS = 1.5, 0.8
_TILING_STATES = 2  # A tiled MLP still has its input and its output's gradient for the whole row.


@dataclass(frozen=True)
class Footprint:
    """The memory use of one model. All fields are sizes in bytes, unless they are counts.

    Attributes:
        parameters, trained_parameters: The number of all parameters, and of trainable parameters.
        weights, trained: The stored size of all parameters, and of trainable parameters.
        cast: The size of compute dtype copies of the matrices that are stored in a wider dtype.
        engine_copy: The memory that the decoding engine holds in addition to the model, which is `cast` plus the fused
            matrices of trainable layers.
        largest_layer: The number of parameters in the largest decoder layer.
        largest_gradients: The peak size of newly computed gradients, before they are added to the accumulated ones.
        residual: The size of one token's hidden state between two layers.
        saved: The activations that one layer saves per token for the backward pass.
        backward: The additional memory per token that one layer's backward pass allocates.
        tiled: The sum of `saved` and `backward` if the dense MLPs are tiled.
    """

    parameters: int
    trained_parameters: int
    weights: int
    trained: int
    cast: int
    engine_copy: int
    layers: int
    width: int
    vocabulary: int
    largest_layer: int
    largest_gradients: int
    residual: int
    saved: int
    backward: int
    tiled: int

    @classmethod
    def of(cls, model: nn.Module, compute_dtype: torch.dtype | None = None) -> "Footprint":
        base = base_model(model)
        embeddings, layers = base.get_input_embeddings().weight, decoder_layers(base) or [base.get_decoder()]
        (vocabulary, width), itemsize = whole_shape(embeddings), (compute_dtype or embeddings.dtype).itemsize
        trained = [each for each in model.parameters() if each.requires_grad]
        matrices = [each for each in _matrices(model) if type(each) is nn.Parameter]
        cast = _count(each for each in matrices if each.itemsize > itemsize) * itemsize
        fused = (each for layer in layers for each in _matrices(layer) if each.ndim == 2 and each.requires_grad)
        chosen = experts_per_token(base.config.get_text_config())
        outputs = max(_output_width(layer, chosen) for layer in layers) * itemsize
        inputs = max(_saved_inputs(layer, itemsize) for layer in layers)
        norms = 2 * 4 * width * (1 + any(each.requires_grad for each in layers[0].parameters() if each.ndim == 1))
        is_tied = getattr(base.get_output_embeddings(), "weight", None) is embeddings
        in_layers = [stored_bytes(each for each in layer.parameters() if each.requires_grad) for layer in layers]
        saved, backward = int(_SAVED_OUTPUTS * outputs) + inputs + norms, int(_BACKWARD_OUTPUTS * outputs)

        def in_layer(module: nn.Module) -> float:
            per_output = (_SAVED_OUTPUTS + _BACKWARD_OUTPUTS) * itemsize
            return per_output * _output_width(module, chosen) + _saved_inputs(module, itemsize)

        def when_tiled(layer: nn.Module) -> int:
            freed = sum(map(in_layer, dense_mlps(layer).values())) * (1 - 1 / TILES)
            return int(in_layer(layer) - freed) + norms + _TILING_STATES * width * itemsize

        return cls(
            parameters=_count(model.parameters()),
            trained_parameters=_count(trained),
            weights=stored_bytes(model.parameters()),
            trained=stored_bytes(trained),
            cast=cast,
            engine_copy=cast + stored_bytes(each for each in fused if each.itemsize == itemsize) * 2 // 3,
            layers=len(layers),
            width=width,
            vocabulary=vocabulary,
            largest_layer=max(_count(layer.parameters()) for layer in layers),
            largest_gradients=max(stored_bytes([embeddings]) * embeddings.requires_grad * (1 + is_tied), *in_layers),
            residual=width * embeddings.itemsize,
            saved=saved,
            backward=backward,
            tiled=min(max(map(when_tiled, layers)), saved + backward),
        )


def experts_per_token(config: Any) -> int:
    count = getattr(config, "num_experts_per_tok", None) or 1
    return max(count) if isinstance(count, list | tuple) else count  # Some configs have a count for each layer.


def stored_bytes(parameters: Iterable[Any]) -> int:
    """Return the unsharded size of the parameters in bytes, including the per-block scales of 4-bit weights."""

    def size(each: Any) -> int:
        return whole_shape(each).numel() * each.itemsize + (each.quant_state.absmax.nbytes if is_packed(each) else 0)

    return sum(map(size, parameters))


def _count(parameters: Iterable[Any]) -> int:
    return sum((each.quant_state.shape if is_packed(each) else whole_shape(each)).numel() for each in parameters)


def _matrices(model: nn.Module) -> list[nn.Parameter]:
    """Return the weights of linear layers and of stacked experts."""
    return [
        each
        for module in model.modules()
        for each in module.parameters(recurse=False)
        if len(whole_shape(each)) == (2 if isinstance(module, nn.Linear | Conv1D) else 3)
    ]


def _saved_inputs(layer: nn.Module, itemsize: int) -> int:
    """Return the size of one token's inputs to the layer's trainable projections, including any dropout masks."""
    linears = [each for each in layer.modules() if isinstance(each, nn.Linear | Conv1D) and each.weight.requires_grad]
    adapted: list[Any] = [each for each in layer.modules() if hasattr(each, "lora_A")]
    masks = sum(each.in_features for each in adapted if dropout_rates(each))
    return sum(each.nx if isinstance(each, Conv1D) else each.in_features for each in linears) * itemsize + masks


def _output_width(layer: nn.Module, chosen_experts: int) -> int:
    """Return the total output width of the layer's projections for one token."""
    width = 0
    for name, module in layer.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and "lora_" not in name:
            width += module.nf if isinstance(module, Conv1D) else module.out_features
        elif hasattr(module, "is_transposed"):
            stacked = [whole_shape(each) for each in module.parameters() if len(whole_shape(each)) == 3]
            width += chosen_experts * sum(shape[2 if module.is_transposed else 1] for shape in stacked)
    return width
