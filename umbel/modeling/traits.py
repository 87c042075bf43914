"""Properties that are read from a model's config, because they affect only sequences that are longer than a probe."""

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
    """Raise unless Umbel can route the token mixing of every layer.

    An unknown layer type could pass a short probe and still give wrong results on long sequences.
    """
    config, has_mixers = model.config.get_text_config(), bool(mixers(model))
    layer_types = set(getattr(config, "layer_types", None) or ())
    if others := layer_types - _ATTENTION_LAYERS - (_MIXER_LAYERS if has_mixers else set()):
        raise UnsupportedModelError(f"it has layers of type {', '.join(sorted(others))}")
    if getattr(config, "attention_chunk_size", None) and not layer_types:
        raise UnsupportedModelError("it uses chunked attention, and its config does not say in which layers")
    if getattr(model, "_is_stateful", False) and not has_mixers and not layer_types:
        raise UnsupportedModelError("it has recurrent layers of an unknown kind")


def declared_chunk(attention_layer: nn.Module) -> int | None:
    config: Any = getattr(attention_layer, "config", None)
    if "chunked_attention" not in (getattr(config, "layer_types", None) or ()):
        return None
    return config.attention_chunk_size if config.layer_types[attention_layer.layer_idx] == "chunked_attention" else None


def declared_window(attention_layer: nn.Module) -> int | None:
    """Return the sliding window size that the config sets for this layer, or None."""
    config: Any = getattr(attention_layer, "config", None)
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[attention_layer.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None


@contextmanager
def short_window(model: PreTrainedModel) -> Iterator[None]:
    """Within this context, shrink the config's sliding window, so that it affects a probe's masks and KV cache."""
    values = vars(model.config.get_text_config())
    own = {name: values[name] for name in ("sliding_window",) if values.get(name)}
    values.update(dict.fromkeys(own, _SHORT_WINDOW))
    try:
        yield
    finally:
        values.update(own)


def rope_switch_length(model: PreTrainedModel) -> int | None:
    """Return the length above which one sequence changes the rotary frequencies of its whole batch, or None."""
    config = model.config.get_text_config()
    lengths = [
        rope["original_max_position_embeddings"] if rope["rope_type"] == "longrope" else config.max_position_embeddings
        for rope in _rope_settings(config)
        if rope["rope_type"] in ("longrope", "dynamic")
    ]
    return min(lengths, default=None)


def context_length(model: PreTrainedModel) -> int | None:
    """Return the maximum sequence length that the model is built for, or None if its config states no limit."""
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
    """Return the maximum sequence length that can be sampled, or None if there is no such limit.

    Rotary embeddings work at any position, but a table of learned position embeddings has a fixed size.
    """
    context = None if any(_rope_settings(model.config.get_text_config())) else context_length(model)
    return context and context + 1  # the last token is never fed to the model


def _rope_settings(config: Any) -> Iterator[dict[str, Any]]:
    """Yield the rotary embedding settings, which a config holds either once or once per layer type."""
    parameters = getattr(config, "rope_parameters", None) or {}
    for settings in (parameters, *parameters.values()):
        if isinstance(settings, dict) and "rope_type" in settings:
            yield settings
