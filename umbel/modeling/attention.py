"""Route a model's attention, convolutions and scans to functions that are passed to its `forward`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from umbel.kernels.attention import Attention, AttentionOptions, Sight
from umbel.kernels.recurrent import Recurrence
from umbel.modeling.mixers import mixers, run_mixer
from umbel.modeling.probe import UnsupportedModelError, attention_named
from umbel.modeling.traits import declared_chunk, declared_window
from umbel.utils.models import overridden_forwards, replaced_attributes
from umbel.utils.tensors import compute_dtype

_IMPLEMENTATION = "umbel"
_KEYWORD = "umbel_attention"
_SIGHT = "umbel_sight"


@dataclass(frozen=True)
class Routed:
    """The functions that one forward pass uses in place of the model's own attention and recurrence.

    Attributes:
        positions: The position of each of the row's tokens within its own sequence.
    """

    attention: Attention
    recurrence: Recurrence | None
    positions: Tensor

    def inputs(self, input_ids: Tensor, position_ids: Tensor | None = None) -> dict[str, Any]:
        """Return the keyword arguments of a forward pass. Pass `position_ids` only if images change the positions."""
        position_ids = self.positions[None] if position_ids is None else position_ids
        return {"input_ids": input_ids, "position_ids": position_ids, "use_cache": False, _KEYWORD: self}


@contextmanager
def routed_attention(model: PreTrainedModel) -> Iterator[None]:
    """Within this context, route the attention of `model`. Each forward pass must then receive `Routed.inputs`.

    Keep the context open during the backward pass, because checkpointed layers run again there.
    """
    # A compiled layer that looked its window up by `layer_idx` would be compiled again for every layer.
    with (
        attention_named(model, _IMPLEMENTATION),
        replaced_attributes(_numbered_modules(model), _SIGHT, _declared_sight),
        overridden_forwards(mixers(model), _mix),
    ):
        yield


def declared_sights(model: PreTrainedModel) -> set[Sight]:
    """Return the combinations of sliding window and chunk size that the model's layers use."""
    decoder = model.get_decoder()
    return set(map(_declared_sight, _numbered_modules(model) or [decoder]))


def _numbered_modules(model: PreTrainedModel) -> list[nn.Module]:
    """Return the modules whose `layer_idx` indexes the config's `layer_types`, which include all attention modules."""
    return [
        each
        for each in model.get_decoder().modules()
        if isinstance(number := vars(each).get("layer_idx"), int)
        and number < len(getattr(vars(each).get("config"), "layer_types", None) or ())
    ]


def _declared_sight(module: nn.Module) -> Sight:
    return Sight(declared_window(module), declared_chunk(module))


@torch.compiler.disable  # the shapes of a scan's branches change from pass to pass
def _mix(mixer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if _KEYWORD not in kwargs:
        raise UnsupportedModelError("its layers do not pass keyword arguments on to their convolutions")
    return run_mixer(mixer, kwargs.pop(_KEYWORD).recurrence, *args, **kwargs)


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
        raise UnsupportedModelError("its layers do not pass keyword arguments on to their attention")
    if attention_mask is not None or kwargs.get("position_bias") is not None:
        raise UnsupportedModelError("its attention has a mask or a bias of its own")
    window, chunk, _ = getattr(module, _SIGHT, None) or _declared_sight(module)
    if (kwargs.get("sliding_window") or None) != window:
        raise UnsupportedModelError("its config and its layers disagree about the sliding window")

    options = AttentionOptions(
        query.size(-1) ** -0.5 if scaling is None else scaling,
        window,
        kwargs.get("softcap"),
        dropout,
        chunk=chunk,
        sinks=kwargs.get("s_aux"),
        borrows_keys=getattr(module, "is_kv_shared_layer", False),
    )
    routed, dtype = kwargs[_KEYWORD], compute_dtype(value)
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _rescale_queries(query, module, routed.positions)
    with torch.autocast(query.device.type, enabled=False):
        return routed.attention(query.to(dtype), key.to(dtype), value.to(dtype), options), None


def _rescale_queries(query: Tensor, layer: Any, positions: Tensor) -> Tensor:
    """Correct Llama 4's query scaling, which uses a token's index in the row instead of its position."""

    def scale(places: Tensor) -> Tensor:
        return ((places + 1) // layer.floor_scale).log1p() * layer.attn_scale + 1

    return query * (scale(positions) / scale(torch.arange(len(positions), device=query.device)))[:, None]


AttentionInterface.register(_IMPLEMENTATION, _route)
