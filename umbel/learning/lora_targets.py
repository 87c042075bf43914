"""Adjusting a LoRA config's target modules for layers that PEFT matches by name but cannot adapt."""

import copy
import re
from typing import Any

from torch import nn

from umbel.modeling.towers import beside_language_model, is_composite


def with_adaptable_targets(config: Any, model: Any) -> Any:
    """Return `config`, or a copy of it with targets that PEFT can adapt in this model.

    The copy is saved with the adapter, so PEFT can load the adapter on the original model without Umbel.
    """
    if config.peft_type != "LORA":
        return config
    targets = config.target_modules or _text_defaults(config, model)
    passed_over, inner = [], set()
    if targets == "all-linear":  # Some MoE routers subclass `nn.Linear`, but return more than the matrix product.
        passed_over = [name for name, each in model.named_modules() if _is_router(each)]
    elif targets and not isinstance(targets, str) and is_composite(model):
        outside = set(beside_language_model(model))
        # A vision tower may wrap each of its linear layers, for example to clip the output.
        for name, each in model.named_modules():
            wrapped = getattr(each, "linear", None)
            matching = [target for target in targets if f".{name}".endswith(f".{target}")]
            if matching and isinstance(wrapped, nn.Linear) and wrapped.weight in outside:
                passed_over.append(name)
                inner.add(f"{matching[0]}.linear")
    if not passed_over and targets == config.target_modules:
        return config
    config = copy.deepcopy(config)
    config.target_modules = targets if isinstance(targets, str) else set(targets) | inner
    if isinstance(excluded := config.exclude_modules, str):
        config.exclude_modules = "|".join([f"(?:{excluded})", *map(re.escape, passed_over)])
    elif passed_over:
        config.exclude_modules = {*(excluded or ()), *passed_over}
    return config


def _text_defaults(config: Any, model: Any) -> Any:
    """Return PEFT's default targets for the language model, if PEFT has none for the multimodal model around it."""
    from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as USUAL

    if config.target_parameters or model.config.model_type in USUAL:
        return config.target_modules
    return USUAL.get(model.config.get_text_config().model_type, config.target_modules)


def _is_router(module: nn.Module) -> bool:
    is_own = type(module).forward is not nn.Linear.forward
    return isinstance(module, nn.Linear) and is_own and type(module).__name__.endswith("Router")
