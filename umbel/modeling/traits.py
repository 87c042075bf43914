"""What a model's config says about long sequences, which no short probe can see."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from umbel.modeling.mixers import mixers
from umbel.modeling.probe import UnsupportedModelError

_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention", "mlp", "moe"}
_MIXER_LAYERS = {"linear_attention", "conv", "mamba", "hybrid"}
_SHORT_WINDOW = 6


def require_known_layers(model: PreTrainedModel) -> None:
    """Raise unless every layer mixes tokens in a way that we route. Others may differ only in long sequences."""
    config, has_mixers = model.config.get_text_config(), bool(mixers(model))
    layer_types = set(getattr(config, "layer_types", None) or ())
    if others := layer_types - _ATTENTION_LAYERS - (_MIXER_LAYERS if has_mixers else set()):
        raise UnsupportedModelError(f"it has layers of type {', '.join(sorted(others))}")
    if getattr(config, "attention_chunk_size", None) and not layer_types:
        raise UnsupportedModelError("it attends in chunks, and does not say in which layers")
    if getattr(model, "_is_stateful", False) and not has_mixers and not layer_types:
        raise UnsupportedModelError("it has recurrent layers of an unknown kind")


def declared_chunk(attention_layer: nn.Module) -> int | None:
    config: Any = getattr(attention_layer, "config", None)
    if "chunked_attention" not in (getattr(config, "layer_types", None) or ()):
        return None
    return config.attention_chunk_size if config.layer_types[attention_layer.layer_idx] == "chunked_attention" else None


def declared_window(attention_layer: nn.Module) -> int | None:
    """The sliding window that the config gives this layer."""
    config: Any = getattr(attention_layer, "config", None)
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[attention_layer.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None


@contextmanager
def short_window(model: PreTrainedModel) -> Iterator[None]:
    """Meanwhile the window that masks and caches read from the config is short enough for a probe to see."""
    values = vars(model.config.get_text_config())
    own = {name: values[name] for name in ("sliding_window",) if values.get(name)}
    values.update(dict.fromkeys(own, _SHORT_WINDOW))
    try:
        yield
    finally:
        values.update(own)


def rope_switch_length(model: PreTrainedModel) -> int | None:
    """The length past which one long row changes the rotary frequencies of every row in its forward pass."""
    config = model.config.get_text_config()
    lengths = [
        rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else config.max_position_embeddings
        for rope in _rope_settings(config)
        if rope["rope_type"] in ("longrope", "dynamic")
    ]
    return min(lengths, default=None)


def context_length(model: PreTrainedModel) -> int | None:
    """The longest sequence that the model is built for, or None if it states no limit."""
    config = model.config.get_text_config()
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if stated is None or stated < 0:
        return None
    stretched = [
        int((rope.get("factor") or 1) * rope.get("original_max_position_embeddings", stated))
        for rope in _rope_settings(config)
        if rope["rope_type"] in ("yarn", "dynamic")
    ]
    return max([stated, *stretched])


def hard_length_limit(model: PreTrainedModel) -> int | None:
    """The longest sequence that can be sampled at all: rotary positions go on, but a table of positions ends."""
    context = None if any(_rope_settings(model.config.get_text_config())) else context_length(model)
    return context and context + 1  # the last token is never fed to the model


def _rope_settings(config: Any) -> Iterator[dict[str, Any]]:
    """The rotary settings, which a config holds either once or for each type of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for settings in (parameters, *parameters.values()):
        if isinstance(settings, dict) and "rope_type" in settings:
            yield settings
