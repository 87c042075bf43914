"""Saving a PEFT adapter so that it loads on the original base model, in PEFT and in vLLM.

PiSSA and its relatives subtract their initial product B₀A₀ from the base. The trained model is W − B₀A₀ + BA, so they
are saved as a plain LoRA adapter of twice the rank, whose factors are [B, −B₀] and [A; A₀].
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedConfig

from umbel.utils.classifiers import output_head
from umbel.utils.models import base_model, stored_revision

_CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_INITIAL = "umbel_initial_factors"
_IRRELEVANT_SETTINGS = re.compile(
    r"^(_|output_|architectures|vocab_size|use_cache)|dtype|drop|token_id|quantiz|_version|_coef"
)
_SUBTRACTING = ("pissa", "olora", "corda", "astra", "lora_ga")


def subtracts_from_base(config: Any) -> bool:
    return config.peft_type == "LORA" and str(config.init_lora_weights).lower().startswith(_SUBTRACTING)


def keep_initial_factors(model: Any) -> None:
    """Store the initial factors of a PiSSA-style adapter. Call this on a new adapter, before it is trained."""
    from peft import get_peft_model_state_dict

    if subtracts_from_base(model.active_peft_config):
        weights = get_peft_model_state_dict(model, save_embedding_layers=False)
        factors = {name: each.to("cpu", copy=True) for name, each in weights.items() if _rank_axis(name) is not None}
        setattr(model, _INITIAL, factors)


def has_initial_factors(model: Any) -> bool:
    return _INITIAL in vars(model)


def save_adapter(model: Any, folder: Path, state: dict[str, Tensor] | None) -> None:
    ends = base_model(model).get_input_embeddings(), output_head(base_model(model))
    # By default, PEFT saves the embeddings only if they were resized or adapted.
    trains_ends = any(each.requires_grad for end in ends for each in end.parameters(recurse=False))
    model.save_pretrained(folder, state_dict=state, save_embedding_layers=trains_ends or "auto")
    (folder / "README.md").unlink(missing_ok=True)
    if not has_initial_factors(model):
        return
    weights, config = load_file(folder / _WEIGHTS), json.loads((folder / _CONFIG).read_bytes())
    for name, initial in getattr(model, _INITIAL).items():
        axis = _rank_axis(name) or 0
        weights[name] = torch.cat([weights[name].float(), (-initial if axis else initial).float()], axis)
    growth = 2**0.5 if config["use_rslora"] else 2  # this preserves the scale alpha / r, or alpha / √r
    config |= {
        "init_lora_weights": True,
        "r": 2 * config["r"],
        "lora_alpha": growth * config["lora_alpha"],
        "rank_pattern": {name: 2 * rank for name, rank in config["rank_pattern"].items()},
        "alpha_pattern": {name: growth * alpha for name, alpha in config["alpha_pattern"].items()},
    }
    config |= {name: None for name in config if name.removesuffix("_config") in _SUBTRACTING}
    save_file(weights, partial := folder / "partial", {"format": "pt"})
    partial.replace(folder / _WEIGHTS)
    (folder / _CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True))


def load_doubled_adapter(model: Any, checkpoint: Path) -> bool:
    """Load the trained half of an adapter that was saved at twice its rank. Return False for any other adapter."""
    if (
        not has_initial_factors(model)
        or json.loads((checkpoint / _CONFIG).read_bytes())["init_lora_weights"] is not True
    ):
        return False
    from peft import set_peft_model_state_dict

    weights = load_file(checkpoint / _WEIGHTS)
    halves = {name: weights[name].chunk(2, _rank_axis(name) or 0)[0] for name in getattr(model, _INITIAL)}
    set_peft_model_state_dict(model, weights | halves)
    return True


def config_overrides(base: Any) -> dict[str, Any]:
    """Return the settings in which a base model's config differs from its stored one, such as RoPE scaling."""

    def differing(ours: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
        changed = {name: each for name, each in ours.items() if name in stored and stored[name] != each}
        parts = {name: differing(changed.pop(name), stored[name]) for name in changed.keys() & base.config.sub_configs}
        changed = {name: each for name, each in changed.items() if not _IRRELEVANT_SETTINGS.search(name)}
        return changed | {name: part for name, part in parts.items() if part}

    with suppress(OSError, TypeError, ValueError):  # it was built in memory, or its source is gone
        location = {"revision": stored_revision(base), "local_files_only": True}
        if PreTrainedConfig.get_config_dict(base.name_or_path, **location)[0]:
            return differing(
                base.config.to_dict(), base.config.from_pretrained(base.name_or_path, **location).to_dict()
            )
    return {}


def recorded_base(record: Mapping[str, Any] | None) -> tuple[str | None, dict[str, Any]]:
    """Return the folder of an adapter's base model, or None if it is gone, and the base's config overrides."""
    base = record["model"].get("base", {}) if record else {}
    return base["path"] if base.get("path") and Path(base["path"]).is_dir() else None, base.get("config_overrides", {})


def _rank_axis(name: str) -> int | None:
    if name.endswith(("lora_A.weight", "lora_embedding_A")):
        return 0
    return 1 if name.endswith(("lora_B.weight", "lora_embedding_B")) else None
