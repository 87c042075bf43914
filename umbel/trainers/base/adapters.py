"""PEFT's adapters on the trained model: a stored one, a new one, and the one of a checkpoint."""

import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.utils import find_adapter_config_file

from umbel.trainers.base.lora_targets import fitted
from umbel.utils.language_models import require_language_adapter
from umbel.utils.models import load_causal_lm, vocabulary_size
from umbel.utils.seeds import seeded
from umbel.utils.slices import join_all

_HUB_OPTIONS = ("revision", "subfolder", "token", "cache_dir")
_DRAWN = (True, False, "gaussian")
ADAPTER_SHAPE = (
    "peft_type",
    "r",
    "lora_alpha",
    "lora_dropout",
    "use_dora",
    "use_rslora",
    "modules_to_save",
    "target_modules",
)


def load_with_adapter(
    name: str, options: Mapping[str, Any], sliced: bool = False, frozen_dtype: torch.dtype | None = None
) -> nn.Module | None:
    """If `name` is a stored adapter, return its base with that adapter, ready to go on training.

    Args:
        frozen_dtype: The default dtype of the base, if the adapter leaves all of it frozen.
    """
    place = {key: options[key] for key in _HUB_OPTIONS if key in options}
    if not is_adapter(name, place):
        return None
    if any(Path(name, place.get("subfolder", "")).glob("model*.safetensors")):
        raise ValueError(
            f"{name} holds both an adapter and a model's weights, which may include it already. Move one of them away."
        )
    try:
        from peft import PeftConfig, PeftModel, load_peft_weights
    except ModuleNotFoundError as error:
        raise ImportError(f"{name} is an adapter, which needs PEFT. Add Umbel's `peft` extra.") from error
    config = PeftConfig.from_pretrained(name, **place)
    require_language_adapter(config, f"The adapter {name}")
    if not config.base_model_name_or_path:
        raise ValueError(
            f"The adapter {name} names no base model. Load it with `PeftModel.from_pretrained`, and pass that."
        )
    rest = {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
    rest |= {"revision": config.revision} if config.revision else {}
    weights = load_peft_weights(name, device="cpu", **place)
    # An adapter that was trained on the language model alone would find none of its modules beside a vision tower.
    text_only = names_text_class(weights)
    dtype = frozen_dtype if freezes_base(config) else None
    base = load_causal_lm(config.base_model_name_or_path, rest, dtype, text_only, sliced)
    _join_what_is_read(base, config)
    fit_embeddings(base, weights)
    return PeftModel.from_pretrained(base, name, is_trainable=True, **place)


def freezes_base(config: Any) -> bool:
    """Whether the adapter neither trains nor rewrites any weight of its base, which then need not be in fp32."""
    trains_some = any(getattr(config, name, None) for name in ("modules_to_save", "trainable_token_indices"))
    is_drawn = config.peft_type == "LORA" and config.init_lora_weights in _DRAWN
    return is_drawn and not trains_some and config.bias == "none"


def fit_embeddings(base: Any, weights: Mapping[str, Any]) -> None:
    """PEFT stores the embeddings among an adapter's `weights` if tokens were added to them."""
    own = next(key for key, module in base.named_modules() if module is base.get_input_embeddings())
    for key, tensor in weights.items():
        if f".{own}." in key and key.endswith(".weight") and len(tensor) != vocabulary_size(base):
            base.resize_token_embeddings(len(tensor), mean_resizing=False)


def with_adapter(model: Any, peft_config: Any, seed: int, is_stored: bool) -> nn.Module:
    """`is_stored` says whether the model was loaded by name. If that brought an adapter, it is the one to train."""
    from peft import get_peft_model  # whoever made a `peft_config` has it installed

    if not getattr(model, "peft_config", None):
        _join_what_is_read(model, peft_config)
        with seeded(seed, "adapter"):  # Trainer seeds only later, and ranks must start alike
            return get_peft_model(model, fitted(peft_config, model))
    if not is_stored or not hasattr(model, "active_peft_config"):
        raise ValueError("The model already has an adapter. Leave `peft_config` out to train it, or merge it first.")
    asked = {name: getattr(peft_config, name, None) for name in ADAPTER_SHAPE}
    stored = {name: getattr(model.active_peft_config, name, None) for name in ADAPTER_SHAPE}
    if differing := [name for name in ADAPTER_SHAPE if asked[name] not in (None, stored[name])]:
        warnings.warn(
            f"The stored adapter goes on training as it is, so `peft_config`'s {differing} have no effect. For a new "
            "adapter, merge the stored one into its base first.",
            stacklevel=2,
        )
    return model


def load_named_adapters(model: Any, checkpoint: Path) -> bool:
    """Trainer finds only an adapter called 'default', since PEFT saves any other in a folder of its own."""
    names = [name for name in getattr(model, "peft_config", ()) if (checkpoint / name / "adapter_config.json").exists()]
    for name in names:
        from peft import load_peft_weights, set_peft_model_state_dict

        set_peft_model_state_dict(model, load_peft_weights(str(checkpoint / name), device="cpu"), name)
    return bool(names) and not (checkpoint / "adapter_config.json").exists()


def names_text_class(keys: Iterable[str]) -> bool:
    """Whether an adapter's weights are named for a model that holds its layers directly, with no tower beside them."""
    return any(re.match(r"base_model\.model\.model\.(layers|embed_tokens|norm)\.", key) for key in keys)


def _join_what_is_read(model: nn.Module, config: Any) -> None:
    """Plain LoRA needs only the shapes of the layers' weights. Any other adapter may start from their values."""
    is_plain = config.peft_type == "LORA" and not config.use_dora and config.init_lora_weights in _DRAWN
    copied = tuple(getattr(config, "modules_to_save", None) or ())
    for name, module in model.named_modules():
        if name.endswith(copied) or (module is model and (not is_plain or config.layer_replication)):
            join_all(module)


def is_adapter(name: str, place: Mapping[str, Any]) -> bool:
    try:
        return find_adapter_config_file(name, **place) is not None
    except (OSError, ValueError):
        return False  # loading it as a model says what is wrong
