"""Writing a model to a folder. Every kind of save goes through `write_model`."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from umbel.modeling.own_heads import HEADS_FILE
from umbel.report.card import card_of_record
from umbel.report.record import RECORD_FILE, write_record
from umbel.saving.adapters import save_adapter
from umbel.saving.extra_tensors import carry_extra_tensors
from umbel.saving.folder import ARGS_FILE, CARD_FILE, replacing_model, set_aside
from umbel.saving.verify import saved_model_fault
from umbel.utils.classifiers import is_classifier
from umbel.utils.models import as_ids, base_model
from umbel.utils.secrets import mask_known

_SHARD_SIZE = "5GB"  # a shard is held in host memory while it is written


@dataclass
class SavedModel:
    """Everything that goes into a model's folder.

    Attributes:
        processors: The tokenizer and any processor, each with a `save_pretrained` method, in the order to save them.
        stop_ids: The tokens that ended a completion in training. They are added to the generation config's EOS tokens.
        state: The full state dict, if the model itself holds only a shard of the weights.
        load_options: The keyword arguments with which the source model was loaded.
        earlier_save: A folder with the source model's extra tensors, in case the source has been deleted.
        card: Keyword arguments for the model card: `name`, `dataset` and `tags`.
    """

    model: nn.Module
    processors: Iterable[Any]
    stop_ids: Iterable[int]
    record: Mapping[str, Any] | None
    state: dict[str, Tensor] | None = None
    heads: dict[str, Tensor] = field(default_factory=dict)
    args: Any = None
    load_options: Mapping[str, Any] = field(default_factory=dict)
    card: Mapping[str, Any] = field(default_factory=dict)
    earlier_save: Path | None = None


def write_model(saved: SavedModel, folder: Path, writer: str | None, verifies: bool) -> None:
    """Write a model atomically, in a format that `from_pretrained` and vLLM can load.

    Args:
        writer: An identifier of the caller, as in `replacing_model`.
        verifies: Whether to read the model back, and raise if it differs. Any earlier model then stays in place, and
            the new files go to a subfolder, because they may be the only copy.
    """
    model, base = saved.model, base_model(saved.model)
    with replacing_model(folder, writer) as new:
        generation_config = getattr(base, "generation_config", None) or GenerationConfig()
        # transformers refuses to save some configs that it loads, such as a temperature without sampling.
        base.generation_config = GenerationConfig()
        try:
            _save_weights(saved, new)
        finally:
            base.generation_config = generation_config
        if not is_classifier(base):
            _with_stop_ids(generation_config, saved.stop_ids).to_json_file(
                new / "generation_config.json", use_diff=True
            )
        for processor in saved.processors:
            processor.save_pretrained(new)
        if saved.heads:
            save_file(saved.heads, new / HEADS_FILE)
        if saved.args is not None:
            torch.save(saved.args, new / ARGS_FILE)
        if saved.record is not None:
            write_record(new / RECORD_FILE, saved.record)
            (new / CARD_FILE).write_text(card_text(saved.record, new, saved.card), encoding="utf-8")
        if verifies and (fault := saved_model_fault(new, model, saved.state, saved.load_options)):
            # Trainer would mistake a ValueError for a ZeRO-3 configuration issue, and save again without weights.
            raise RuntimeError(
                f"The saved model does not load as the one that was trained: {fault}. Its files are in "
                f"{set_aside(new, folder)}, and any earlier model in {folder} is unchanged. If you changed the model's "
                "modules or its config after loading it, repeat that change when you load these weights."
            )


def card_text(record: Mapping[str, Any], folder: Path, keywords: Mapping[str, Any]) -> str:
    return str(mask_known(card_of_record(record, folder, **keywords)))


def _save_weights(saved: SavedModel, folder: Path) -> None:
    model, state = saved.model, saved.state and dict(saved.state)  # transformers empties the dict that it is given
    if not isinstance(model, PreTrainedModel):
        save_adapter(model, folder, state)
        return
    for name in model.config.sub_configs:  # loading uses these dtypes, but `save_pretrained` sets only the outer one
        if (part := getattr(model.config, name, None)) is not None:
            part.dtype = model.dtype
    # transformers would write nothing except on rank 0, even under `save_on_each_node`.
    vars(model)["should_save_on_this_rank"] = lambda _: True
    try:
        model.save_pretrained(folder, state_dict=state, max_shard_size=_SHARD_SIZE)
    finally:
        del vars(model)["should_save_on_this_rank"]
    # For a classifier, the source model's LM head would count as an extra tensor.
    if not getattr(model, "peft_config", None) and not is_classifier(model):
        carry_extra_tensors(model, folder, saved.load_options, saved.earlier_save)


def _with_stop_ids(config: GenerationConfig, stop_ids: Iterable[int]) -> GenerationConfig:
    config, stored = copy.deepcopy(config), as_ids(config.eos_token_id)
    if len(stops := dict.fromkeys((*stored, *stop_ids))) > len(stored):
        config.eos_token_id = list(stops)
    config.compile_config = None
    config._from_model_config = False  # otherwise, loading may derive it from config.json again
    return config
