"""Merging an adapter into its base model. Nothing is written unless the result matches the trained model's outputs."""

import statistics
import uuid
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from umbel.data.replies import reply_stop_ids
from umbel.learning.processor import StoredProcessor
from umbel.modeling.own_heads import HEADS_FILE
from umbel.modeling.towers import is_composite
from umbel.modeling.vision import image_token
from umbel.report.record import read_record
from umbel.saving.folder import STAGING_FOLDER, finish_replacing, model_files
from umbel.saving.model import SavedModel, write_model
from umbel.saving.verify import probe_ids, probe_logprobs
from umbel.scripts.model_config import ModelConfig, get_quantization_config
from umbel.scripts.stored_adapter import StoredAdapter
from umbel.trainers.checkpoints.weights import as_text_class
from umbel.utils.classifiers import align_tokens, is_classifier, output_head, token_scores
from umbel.utils.models import base_model, vocabulary_size

_TOLERANCE = 1e-3  # allows for fp32 rounding
_HARMLESS_ROUNDING = 0.05  # as a fraction of the adapter's effect on the logits
_NOISE_FACTOR, _INT8_GAP = 5, 0.25


def merge_adapter(name: str, output_dir: Path, base: ModelConfig, trust_remote_code: bool = False) -> list[str]:
    """Write the merged model, and return notes for the user. If `base` names no model, the adapter's base is used."""
    adapter = StoredAdapter.find(name, base.model_name_or_path, trust_remote_code)
    _require_free(output_dir)
    quantization = get_quantization_config(base) or adapter.trained_quantization
    with torch.no_grad():
        tokenizer, wrapped = adapter.tokenizer(), adapter.load(quantization)
        _require_as_trained(wrapped, adapter)
        ids = torch.tensor([probe_ids(tokenizer)])
        adapted = _logits(wrapped, ids)
        with wrapped.disable_adapter():
            effect = adapted - _logits(wrapped, ids)
        was_tied, trained = _is_tied(wrapped), {each for each in wrapped.parameters() if each.requires_grad}

        model = _merged(wrapped)
        if not is_composite(model) and adapter.base_config.get_text_config() is not adapter.base_config:
            model = _with_vision_tower(model, adapter.load_base(quantization))
        _retie(model, was_tied)
        if not (gap := _median_norm(_logits(model, ids) - adapted) / _median_norm(adapted)) <= _TOLERANCE:
            raise ValueError(
                f"Merging changes the logits of {name} by {gap:.2g} of their norm. If its weights "
                "are finite, PEFT cannot merge this kind of adapter. Load it with PEFT instead."
            )

        asked = None if base.dtype in (None, "auto") else getattr(torch, str(base.dtype))
        half = next((each for each in (asked, adapter.base_dtype) if each not in (None, torch.float32)), torch.bfloat16)
        with _rounding(model, half):
            error = _logits(model, ids) - adapted
        is_harmless = _median_norm(error) <= _HARMLESS_ROUNDING * _median_norm(effect) or not _median_norm(effect)
        dtype = asked or (adapter.base_dtype if is_harmless else torch.float32)
        if dtype != torch.float32:
            _cast(model, dtype, trained if dtype == adapter.base_dtype else set(model.parameters()))

    kept = _share_kept(effect, error)
    merge = {"adapter": str(Path(name).resolve()), "needs_float32": dtype == torch.float32 and not is_harmless}
    record = adapter.record and adapter.record | {"merge": merge | {f"kept_in_{_name(half)}": kept}, "probe": None}
    processor = (
        [StoredProcessor.load(adapter.places, tokenizer, adapter.options)] if image_token(model) is not None else []
    )
    stops = reply_stop_ids(model, tokenizer)
    if is_classifier(model) and adapter.record:
        align_tokens(model, tokenizer, stops)
    card = {"name": output_dir.resolve().name}
    saved = SavedModel(model, [tokenizer, *processor], stops, record, load_options=adapter.options, card=card)
    write_model(saved, output_dir, writer=uuid.uuid4().hex, verifies=True)

    noise = _median_norm(error) / (_median_norm(effect) or float("inf"))
    notes = {
        f"The merged weights are in {_name(dtype)}. A cast to {_name(half)} keeps {kept:.0%} of the adapter's effect "
        f"on the logits, with an error of {noise:.0%} of that effect.": True,
        "To keep all of it, serve this model in float32, as with vLLM's `--dtype float32`, or serve the base with the "
        "adapter.": merge["needs_float32"],
        "To keep all of it, merge with `--dtype float32`.": dtype != torch.float32 and not is_harmless,
        "The adapter changes the embedding and the head differently, so they are no longer tied.": was_tied
        and not _is_tied(model),
        f"Your own heads are left out. They stay in {Path(name, HEADS_FILE)}.": Path(name, HEADS_FILE).exists(),
    }
    return [note for note, holds in notes.items() if holds]


def _require_free(folder: Path) -> None:
    """Raise unless `folder` is new, empty or an earlier merge. An earlier merge that differs is moved aside later."""
    finish_replacing(folder)
    is_empty = not folder.exists() or (
        folder.is_dir() and not {each.name for each in folder.iterdir()} - {STAGING_FOLDER}
    )
    is_merge = (
        folder.is_dir() and "config.json" in model_files(folder) and "merge" in (read_record(folder) or ["merge"])
    )
    if not is_empty and not is_merge:
        raise FileExistsError(f"{folder} exists, and merging overwrites nothing. Name a new or empty `--output_dir`.")


def _require_as_trained(model: nn.Module, adapter: StoredAdapter) -> None:
    """Raise if the log-probabilities differ from those that the trainer recorded by more than rounding explains."""
    if not adapter.record or not (probe := adapter.record.get("probe")) or None in probe["logprobs"]:
        return

    def distance(first: list[float], second: list[float]) -> float:
        return statistics.median(abs(one - other) for one, other in zip(first, second, strict=True))

    ours = probe_logprobs(model, probe["ids"])
    gap, limit = distance(ours, probe["logprobs"]), _TOLERANCE
    if (adapter.record["model"]["quantization"] or {}).get("load_in_8bit"):  # 8-bit layers round the activations too
        limit = _INT8_GAP
    elif gap > limit and (not probe["is_fp32"] or adapter.record["options"].get("tf32")):
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
            limit += _NOISE_FACTOR * distance(ours, probe_logprobs(model, probe["ids"]))
    if not gap <= limit:
        raise ValueError(
            f"On the base {adapter.base}, {adapter.name} does not compute what it did in training: its "
            f"log-probabilities differ by {gap:.2g}, and rounding explains {limit:.2g}. Name the model that it was "
            "trained on with `--base_model_name_or_path`, and leave the quantization flags out. To merge it into "
            "other weights on purpose, use a copy of the adapter without its umbel_run.json."
        )


def _logits(model: nn.Module, ids: Tensor) -> Tensor:
    """Return the logits minus their mean, which affects no probability and is large in some models."""
    if is_classifier(base_model(model)):
        return token_scores(model, ids)
    logits = model(input_ids=ids, use_cache=False).logits
    return logits - logits.mean(-1, keepdim=True)


def _median_norm(logits: Tensor) -> float:
    """Return the median norm over tokens. The median ignores the few tokens that rounding routes to other experts."""
    return logits.norm(dim=-1).median().item()


def _share_kept(effect: Tensor, error: Tensor) -> float:
    """Return the share of the adapter's effect that survives rounding, as the median projection over tokens."""
    shares = ((effect + error) * effect).sum(-1) / effect.square().sum(-1)
    return shares.nan_to_num(1.0).median().clamp(0, 1).item()


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _is_tied(model: Any) -> bool:
    return not set(model.get_input_embeddings().parameters()).isdisjoint(output_head(model).parameters())


def _untie(model: Any) -> None:
    shared = set(model.get_input_embeddings().parameters())
    for module in output_head(model).modules():
        if isinstance(module, nn.Linear) and module.weight in shared:
            module.weight = nn.Parameter(module.weight.clone(), module.weight.requires_grad)


def _merged(wrapped: Any) -> PreTrainedModel:
    _untie(wrapped)  # otherwise, an update to the head would change the embedding too
    if getattr(wrapped.active_peft_config, "layer_replication", None):  # the copies of a layer share its weights
        for module in wrapped.modules():
            for key, weight in list(module.named_parameters(recurse=False)):
                setattr(module, key, weight if weight.requires_grad else nn.Parameter(weight.clone(), False))
    with warnings.catch_warnings(action="ignore"):  # PEFT warns about tied weights
        return wrapped.merge_and_unload()


def _retie(model: PreTrainedModel, was_tied: bool) -> None:
    embedding, head = model.get_input_embeddings(), output_head(model)
    if is_tied := was_tied and torch.equal(embedding.weight, head.weight):
        head.weight = embedding.weight
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = is_tied


def _with_vision_tower(text: PreTrainedModel, whole: PreTrainedModel) -> PreTrainedModel:
    """Copy merged language model weights into the full vision-language model.

    This is for an adapter of the language model alone. Inference servers know its base only by the full model's class.
    """
    if vocabulary_size(whole) != vocabulary_size(text):
        whole.resize_token_embeddings(vocabulary_size(text), mean_resizing=False)
    _untie(whole)
    with as_text_class(whole):
        whole.load_state_dict(text.state_dict(), assign=True)
    return whole


@contextmanager
def _rounding(model: nn.Module, dtype: torch.dtype) -> Iterator[None]:
    """Round each module's weights to `dtype` only while it runs, so that no second copy of the model is needed."""
    exact: dict[nn.Parameter, Tensor] = {}

    def round_weights(module: nn.Module, *_: Any) -> None:
        for each in filter(torch.is_floating_point, module.parameters(recurse=False)):
            exact[each], each.data = each.data, each.data.to(dtype).float()

    def restore(module: nn.Module, *_: Any) -> None:
        for each in exact.keys() & set(module.parameters(recurse=False)):
            each.data = exact.pop(each)

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(round_weights))
            hooks.enter_context(module.register_forward_hook(restore))
        yield


def _cast(model: PreTrainedModel, dtype: torch.dtype, always: set[nn.Parameter]) -> None:
    """Cast the weights to `dtype`, except for vectors outside `always` that the base stores in higher precision."""
    for parameter in filter(torch.is_floating_point, model.parameters()):
        values = parameter.data.to(dtype)
        if parameter.dim() > 1 or parameter in always or torch.equal(values.float(), parameter):
            parameter.data = values
        if not parameter.isfinite().all():
            raise ValueError(f"Some weights are too large for {dtype}. Choose `--dtype bfloat16` or `float32`.")
