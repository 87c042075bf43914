"""Tiny random models of any type in transformers, made by shrinking the type's default config."""

import inspect
import re
import sys
from collections.abc import Iterator
from typing import Any

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig, PreTrainedModel

from benchmarks.architectures.tiny_sizes import COMPLETIONS, HEAD, SIZES, SPECIAL_IDS, VARIANTS, VOCABULARY

Values = dict[str, Any]

MOST_PARAMETERS = 30_000_000
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "depth", "layers")
_LAYER_NUMBERS = re.compile(r"(_layers|_layer_ids|_layer_indices|_idxs|_indexes)$")
_NOISE = re.compile(r"jitter|layerdrop|drop_path|aux_loss_coef")  # the oracle draws no noise and has no router loss


def tiny_models(model_type: str, kind: type[PreTrainedModel], seed: int) -> Iterator[PreTrainedModel | Exception]:
    """Yield a model, or the exception from building it, for each of the size `VARIANTS`."""
    for variant in VARIANTS:
        try:
            yield _drawn(kind, _tiny_config(model_type, kind, variant), seed)
        except Exception as error:
            yield error


def _tiny_config(model_type: str, kind: type[PreTrainedModel], variant: Values) -> PreTrainedConfig:
    default = CONFIG_MAPPING[model_type]()
    if kind.config_class is type(default.get_text_config()):
        default = default.get_text_config()
    return type(default)(**_shrunk(default, variant, {}))


def _drawn(kind: type[PreTrainedModel], config: PreTrainedConfig, seed: int) -> PreTrainedModel:
    with torch.device("meta"):
        sizes = {name: each.numel() for name, each in kind._from_config(config).named_parameters()}
    if sum(sizes.values()) > MOST_PARAMETERS:
        raise ValueError(f"it stays large, above all in {max(sizes, key=sizes.__getitem__)}")
    torch.manual_seed(seed)
    model = kind._from_config(config, dtype=torch.float32)
    with torch.no_grad():  # the default initialization hides many wrong masks, and zeroes some branches
        for parameter in model.parameters():
            if parameter.dim() > 1:
                parameter.normal_(std=0.4 if parameter.dim() == 3 and parameter.size(1) == 1 else 0.1)
            elif not parameter.any():
                parameter.normal_(std=0.2)
    return model.eval()


def _shrunk(config: PreTrainedConfig, variant: Values, ids: dict[str, int]) -> Values:
    values = {name: each for name, each in config.to_dict().items() if not name.startswith("_")}
    own = {int(layer): each for layer, each in (values.pop("per_layer_config", None) or {}).items()}
    values |= _fewer_layers(values, own)
    for name, value in values.items():
        if isinstance(part := vars(config).get(name), PreTrainedConfig):
            values[name] = _shrunk(part, variant, ids)
        else:
            values[name] = _small(name, value, variant, ids)
    if values.get("kv_lora_rank"):  # latent attention has a key for each head, and its `head_dim` is the rotary part
        values |= {"num_key_value_heads": values.get("num_attention_heads")}
        values |= {"head_dim": values.get("qk_rope_head_dim")} if "head_dim" in values else {}
    values |= COMPLETIONS.get(config.model_type, {})
    if rope := values.get("rope_parameters"):
        has_axes = "mrope_section" in inspect.getsource(sys.modules[type(config).__module__])
        values["rope_parameters"] = _small_rope(rope, values.get("head_dim") or HEAD, has_axes)
    return values


def _small(name: str, value: Any, variant: Values, ids: dict[str, int]) -> Any:
    if name in SPECIAL_IDS:
        return SPECIAL_IDS[name]
    if re.search(r"token_(id|index)$", name) and type(value) is int:  # use ids that the tokenizer does not
        return ids.setdefault(name.rpartition("_")[0], VOCABULARY - 1 - len(ids))
    if name == "is_decoder":
        return True
    if isinstance(value, float) and _NOISE.search(name):
        return 0.0
    if isinstance(value, list) and value and all(type(each) is int for each in value):
        return [_small(name, each, variant, ids) for each in value]
    if isinstance(value, dict) and name != "rope_parameters":
        return {key: _small(str(key), each, variant, ids) for key, each in value.items()}
    if name in variant:
        return variant[name]
    if type(value) is not int or value <= 1:
        return value
    return next((size for pattern, size in SIZES if re.fullmatch(pattern, name)), value)


def _fewer_layers(values: Values, own: dict[int, Values]) -> Values:
    """Return the config values that keep only the first layer of each kind, and the last layer.

    A layer's kind is given by the config's per-layer lists. `own` holds the config's per-layer overrides.
    """
    name = next((name for name in _LAYER_COUNTS if type(values.get(name)) is int), None)
    count = values[name] if name else len(values.get("layers_block_type") or ())
    lists = {key: each for key, each in values.items() if isinstance(each, list) and each}
    each_layer = {key: each for key, each in lists.items() if len(each) == count}
    numbers = {key: each for key, each in lists.items() if _LAYER_NUMBERS.search(key) and type(each[0]) is int}
    numbers = {key: each for key, each in numbers.items() if len(set(each)) == len(each)}
    each_layer = {key: each for key, each in each_layer.items() if key not in numbers}
    kinds = [
        (*(str(each[layer]) for each in each_layer.values()), *(layer in each for each in numbers.values()))
        for layer in range(count)
    ]
    kept = sorted({0, count - 1, *map(kinds.index, kinds)})[:6] if count else []
    return (
        ({name: len(kept)} if name else {})
        | ({"per_layer_config": {new: own[old] for new, old in enumerate(kept) if old in own}} if own else {})
        | {key: [each[layer] for layer in kept] for key, each in each_layer.items()}
        | {key: [new for new, old in enumerate(kept) if old in each] for key, each in numbers.items()}
    )


def _small_rope(rope: Values, head: int, has_axes: bool) -> Values:
    if "rope_type" not in rope:  # there is one for each type of layer
        return {
            name: _small_rope(each, head, has_axes) if isinstance(each, dict) else each for name, each in rope.items()
        }
    rope = {name: _small(name, each, {}, {}) for name, each in rope.items()}
    pairs = int(head * (rope.get("partial_rotary_factor") or 1)) // 2
    if (has_axes and rope["rope_type"] != "axial") or "mrope_section" in rope:
        rope["mrope_section"] = [third := (pairs + 1) // 3, third, pairs - 2 * third]
    return rope
