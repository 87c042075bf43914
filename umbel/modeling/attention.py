"""Route a model's attention layers to a function that is passed to its `forward`."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from umbel.kernels.attention import Attention, AttentionOptions
from umbel.modeling.probe import UnsupportedModelError, attention_named
from umbel.modeling.traits import declared_window
from umbel.utils.tensors import compute_dtype

_IMPLEMENTATION = "umbel"
_KEYWORD = "umbel_attention"


@dataclass(frozen=True)
class Routed:
    """One type for every attention, so that a compiled layer does not specialise on it."""

    attention: Attention


def routed_attention(model: PreTrainedModel) -> AbstractContextManager[None]:
    """While this is open, each forward of `model` needs `routed_inputs`.

    Checkpointed layers run again in the backward pass, so keep it open for that too.
    """
    return attention_named(model, _IMPLEMENTATION)


def routed_inputs(input_ids: Tensor, position_ids: Tensor, attention: Attention) -> dict[str, Any]:
    """The keywords of a forward pass whose layers call `attention`."""
    return {"input_ids": input_ids, "position_ids": position_ids, "use_cache": False, _KEYWORD: Routed(attention)}


def _route(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if _KEYWORD not in kwargs:
        raise UnsupportedModelError("its layers do not pass keywords on to their attention")
    if attention_mask is not None or kwargs.get("position_bias") is not None:
        raise UnsupportedModelError("its attention has a mask or a bias of its own")
    if kwargs.get("s_aux") is not None:
        raise UnsupportedModelError("its attention has sinks")
    window = declared_window(module)
    if (kwargs.get("sliding_window") or None) != window:
        raise UnsupportedModelError("its config and its layers disagree about the sliding window")

    scale = query.size(-1) ** -0.5 if scaling is None else scaling
    options = AttentionOptions(scale, window, kwargs.get("softcap"), dropout)
    dtype = compute_dtype(value)
    with torch.autocast(query.device.type, enabled=False):
        return kwargs[_KEYWORD].attention(query.to(dtype), key.to(dtype), value.to(dtype), options), None


# Layers are compiled around their attention, whose shapes and kernels change from pass to pass.
AttentionInterface.register(_IMPLEMENTATION, torch.compiler.disable(_route))
