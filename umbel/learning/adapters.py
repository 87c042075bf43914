"""Adding a new PEFT adapter to the policy, or loading a saved one from a folder or a checkpoint."""

import copy
import re
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.utils import find_adapter_config_file

from umbel.data.replies import reply_stop_ids
from umbel.learning.adapter_types import refusal_of, rewrites_base_on_loading, unmergeable_bias
from umbel.learning.lora_targets import with_adaptable_targets
from umbel.modeling.own_heads import is_own_head
from umbel.modeling.sharding import is_sharded
from umbel.report.record import find_record
from umbel.saving.adapters import has_initial_factors, keep_initial_factors, recorded_base
from umbel.saving.verify import changed_base_weight
from umbel.utils.classifiers import HEAD, align_tokens, output_head
from umbel.utils.language_models import require_language_adapter
from umbel.utils.models import (
    base_model,
    hub_options_in,
    load_causal_lm,
    load_tokenizer,
    loading_whole,
    vocabulary_size,
)
from umbel.utils.seeds import seeded
from umbel.utils.slices import join_all

_RANDOM_INITS = (True, False, "gaussian")
_CLASSIFIER_HEADS = {HEAD, "classifier"}  # PEFT adds both to the `modules_to_save` of a classifier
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
    name: str,
    options: Mapping[str, Any],
    sliced: bool = False,
    frozen_dtype: torch.dtype | None = None,
    classifies: bool = False,
) -> nn.Module | None:
    """Load a saved adapter on its base model, ready for further training. Return None if `name` is not an adapter.

    Args:
        frozen_dtype: The default dtype of the base model, if the adapter leaves all its weights frozen.
        classifies: Whether the adapter must be that of a sequence classifier, instead of a language model.
    """
    hub_options = hub_options_in(options)
    if not is_adapter(name, hub_options):
        return None
    if any(Path(name, hub_options.get("subfolder", "")).glob("model*.safetensors")):
        raise ValueError(
            f"{name} holds both an adapter and a model's weights, which may include it already. Move one of them away."
        )
    try:
        from peft import PeftConfig, PeftModel, load_peft_weights
    except ModuleNotFoundError as error:
        raise ImportError(f"{name} is an adapter, which needs PEFT. Add Umbel's `peft` extra.") from error
    config = PeftConfig.from_pretrained(name, **hub_options)
    if not classifies:
        require_language_adapter(config, f"The adapter {name}")
    elif config.task_type != "SEQ_CLS":
        raise ValueError(f"The adapter {name} is not that of a classifier. Merge it first, as with `umbel merge`.")
    if not config.base_model_name_or_path:
        raise ValueError(
            f"The adapter {name} names no base model. Load it with `PeftModel.from_pretrained`, and pass that."
        )
    folder, overrides = recorded_base(find_record(name, hub_options.get("revision")))
    rest = overrides | {key: value for key, value in options.items() if key not in ("revision", "subfolder")}
    rest |= {"revision": config.revision} if config.revision else {}
    weights = load_peft_weights(name, device="cpu", **hub_options)
    # An adapter that was trained on the language model alone has module names that the multimodal model lacks.
    text_only = names_text_class(weights)
    source = config.base_model_name_or_path
    # A relative path may have been written from another working directory.
    source = source if Path(source).is_dir() else folder or source
    dtype = frozen_dtype if freezes_base(config) else None
    base = load_causal_lm(source, rest, dtype, text_only, sliced, classifies)
    _gather_weights_for_init(base, config)
    fit_embeddings(base, weights)
    with suppress(OSError):  # The generation config holds the tokens at which the adapter has learned to stop.
        base.generation_config = GenerationConfig.from_pretrained(name, **hub_options)
    require_supported(base, config)
    return PeftModel.from_pretrained(base, name, is_trainable=True, **hub_options)


def classifier_adapter(config: Any) -> Any:
    """Return a copy of a PEFT config for a sequence classifier, with which PEFT trains and saves the head."""
    config = copy.deepcopy(config)
    config.task_type = "SEQ_CLS"
    return config


def load_reward_adapter(name: str, options: Mapping[str, Any]) -> tuple[nn.Module, Any] | None:
    """Load an adapter that `RewardTrainer` saved, and its tokenizer. Return None if `name` is anything else."""
    if not is_adapter(name, {}) or (find_record(name) or {}).get("algorithm") != "Reward":
        return None
    with seeded(0), loading_whole():  # The base's head is drawn at random before the adapter's replaces it.
        model: Any = load_with_adapter(name, options, classifies=True)
    tokenizer = load_tokenizer(name, "reward_processing_classes", **options)
    align_tokens(base_model(model), tokenizer, reply_stop_ids(base_model(model), tokenizer))
    return model.eval().requires_grad_(False), tokenizer


def freezes_base(config: Any) -> bool:
    """Return whether the adapter neither trains nor rewrites any base weight. If so, the base need not be in fp32."""
    copied = set(getattr(config, "modules_to_save", None) or ()) - _CLASSIFIER_HEADS
    trains_some = copied or getattr(config, "trainable_token_indices", None)
    is_drawn = config.peft_type == "LORA" and config.init_lora_weights in _RANDOM_INITS
    return is_drawn and not trains_some and config.bias == "none"


def fit_embeddings(base: Any, weights: Mapping[str, Any]) -> None:
    """Resize the base model's embeddings to match the adapter's `weights`, which include them if tokens were added."""
    own = next(key for key, module in base.named_modules() if module is base.get_input_embeddings())
    for key, tensor in weights.items():
        if f".{own}." in key and key.endswith(".weight") and len(tensor) != vocabulary_size(base):
            base.resize_token_embeddings(len(tensor), mean_resizing=False)


def require_supported(model: Any, peft_config: Any) -> None:
    """Raise if an adapter would not train as PEFT defines it, or could not be saved, loaded and merged."""
    if _has_bare_adapter(model):
        raise ValueError(
            "This model has the layers of a PEFT adapter, but is not the `PeftModel` that holds them, so it could "
            "not be saved. `peft_config` and `get_peft_model` change a model in place. To go on with that adapter, "
            "pass the earlier `trainer.model` and no `peft_config`. To start afresh, load the model again."
        )
    for config in filter(None, (peft_config, *getattr(model, "peft_config", {}).values())):
        if reason := refusal_of(config, bool(getattr(model, "is_quantized", False))):
            raise NotImplementedError(f"This adapter is not supported, because {reason}. Use LoRA or another adapter.")


def require_stored_base(model: Any, peft_config: Any) -> None:
    """Raise if the base model in memory differs from the stored one, on which a saved adapter would be loaded."""
    if is_sharded(model) or has_initial_factors(model):
        return
    rewrites = any(map(rewrites_base_on_loading, getattr(model, "peft_config", {}).values()))
    copied = set(getattr(peft_config, "modules_to_save", None) or ()) | _CLASSIFIER_HEADS
    targets = getattr(peft_config, "target_modules", None) or ()
    if getattr(peft_config, "trainable_token_indices", None) or "embed" in str(targets) or "lm_head" in targets:
        copied |= {"embed_tokens", "lm_head"}

    def is_saved(name: str, weight: Tensor) -> bool:
        if hasattr(model, "peft_config"):
            return weight.requires_grad or (rewrites and ".base_layer." in name)
        return any(f".{each}." in f".{name}" for each in copied)

    if name := changed_base_weight(model, is_saved):
        raise ValueError(
            f"The model's {name} differs from that of {base_model(model).name_or_path}, which a saved adapter would "
            "be loaded on. If you have merged an adapter or edited weights, save the model with `save_pretrained`, "
            "and pass that folder as `model`. Pass an adapter such as PiSSA as `peft_config`, in place of applying "
            "it yourself."
        )


def require_savable(model: Any) -> None:
    """Raise if the adapter cannot be merged, or if PEFT would not save a weight that trains."""
    if not hasattr(model, "active_peft_config"):
        return
    from peft import get_peft_model_state_dict

    if layer := unmergeable_bias(model):
        raise NotImplementedError(
            f"The adapter adds a bias to {layer}, which has none, so it could never be merged. Adapt only layers that "
            "have a bias, or turn `lora_bias` off."
        )
    parameters, base = dict(model.named_parameters(remove_duplicate=False)), base_model(model)
    ends = {each for end in (base.get_input_embeddings(), output_head(base)) for each in end.parameters()}
    foreign = {
        name: each
        for name, each in parameters.items()
        if each.requires_grad and each not in ends and not is_own_head(name)
        if not any(adapter in name.split(".") for adapter in model.peft_config)
    }
    if foreign:
        state = model.state_dict(keep_vars=True)
        saved = set(get_peft_model_state_dict(model, state, model.active_adapters[0], False, False).values())
        if lost := [name for name, each in foreign.items() if each not in saved]:
            raise ValueError(
                f"{lost[0]} trains, but is not part of the adapter, so it would not be saved. Name its module in the "
                "adapter's `modules_to_save`, or freeze it."
            )


def _has_bare_adapter(model: Any) -> bool:
    is_wrapped = hasattr(model, "active_peft_config") or getattr(model, "_hf_peft_config_loaded", False)
    return not is_wrapped and any(hasattr(each, "adapter_layer_names") for each in model.modules())


def with_adapter(model: Any, peft_config: Any, seed: int, is_stored: bool, revision: str | None) -> nn.Module:
    """Return the model with a new adapter, or with the saved adapter that was loaded with it.

    Args:
        is_stored: Whether the model was loaded by name. If it came with an adapter, that adapter goes on training.
    """
    from peft import get_peft_model  # PEFT is optional, but whoever made a `peft_config` has it.

    if not getattr(model, "peft_config", None):
        _gather_weights_for_init(model, peft_config)
        # Trainer sets the seed only later, and all ranks must start with the same weights.
        with seeded(seed, "adapter"):
            adapted = get_peft_model(model, with_adaptable_targets(peft_config, model), revision=revision)
        keep_initial_factors(adapted)
        return adapted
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
    """Load the adapters that have their own subfolders in a checkpoint, and return whether it has only such adapters.

    PEFT saves every adapter that is not called "default" in a subfolder, where Trainer does not look.
    """
    names = [name for name in getattr(model, "peft_config", ()) if (checkpoint / name / "adapter_config.json").exists()]
    for name in names:
        from peft import load_peft_weights, set_peft_model_state_dict

        set_peft_model_state_dict(model, load_peft_weights(str(checkpoint / name), device="cpu"), name)
    return bool(names) and not (checkpoint / "adapter_config.json").exists()


def names_text_class(keys: Iterable[str]) -> bool:
    """Return whether an adapter's weights are named for a text-only model, as opposed to one with a vision tower."""
    return any(re.match(r"base_model\.model\.model\.(layers|embed_tokens|norm)\.", key) for key in keys)


def _gather_weights_for_init(model: nn.Module, config: Any) -> None:
    """Gather the sharded weights whose values the adapter's initialization may read.

    Plain LoRA needs only their shapes.
    """
    is_plain = config.peft_type == "LORA" and not config.use_dora and config.init_lora_weights in _RANDOM_INITS
    copied = tuple(getattr(config, "modules_to_save", None) or ())
    for name, module in model.named_modules():
        if name.endswith(copied) or (module is model and (not is_plain or config.layer_replication)):
            join_all(module)


def is_adapter(name: str, hub_options: Mapping[str, Any]) -> bool:
    try:
        return find_adapter_config_file(name, **hub_options) is not None
    except (OSError, ValueError):
        return False  # Loading it as a model then reports what is wrong.
