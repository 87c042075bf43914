"""Comparing a model in memory with the one that `from_pretrained` loads, without holding a second copy.

The saved model is loaded in the ordinary way, so that its config, dtype, weight tying and key renaming all take effect.
Each weight matrix in its layers is reduced to a sample of its values as soon as it has been read.
"""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers.utils.logging import disable_progress_bar, enable_progress_bar, is_progress_bar_enabled

from umbel.modeling.probe import summary
from umbel.utils.classifiers import is_classifier, token_scores
from umbel.utils.models import (
    base_model,
    holds_classifier,
    inference,
    load_causal_lm,
    loading_whole,
    stored_revision,
    whole_shape,
)
from umbel.utils.seeds import seeded
from umbel.utils.slices import loading_reduced, placeholder

logger = logging.getLogger(__name__)

_SAMPLED_VALUES = 4096
_SAMPLE = "umbel_sample"
_PROBE_TEXT, _PROBE_TOKENS = "The merged model must agree with its adapter on this sentence, by 4 + 7 checks.", 24


def saved_model_fault(
    folder: Path, model: nn.Module, state: Mapping[str, Tensor] | None, options: Mapping[str, Any]
) -> str | None:
    """Return how the model in `folder` differs from `model`, or None. `state` has a sharded model's full weights."""
    if getattr(model, "peft_config", None):  # `require_savable` has checked the base, and what PEFT will store
        tensors = (each for path in folder.rglob("adapter_model.safetensors") for each in load_file(path).values())
        return None if any(each.numel() for each in tensors) else "the adapter has no weights"
    if not any(folder.glob("*.safetensors")):
        return "it has no weights"
    try:
        stored = _samples(str(folder), {"trust_remote_code": options.get("trust_remote_code", False)})
    except Exception as error:  # a custom model class may not be loadable through the Auto classes
        logger.warning("The saved model was not verified, because loading it failed with %s.", summary(error))
        return None
    ours = state or model.state_dict()
    for name, (shape, values) in stored.items():
        if name not in ours or ours[name].shape != shape:
            return f"the loaded model has a tensor {name} of shape {list(shape)}, which the trained one lacks"
        # A half-precision model may store some vectors in fp32, which not every loader preserves.
        dtype = base_model(model).dtype if len(shape) < 2 else torch.float32
        if not torch.equal(values.to(dtype).nan_to_num(), _sample(ours[name]).to(dtype).nan_to_num()):
            return f"{name} has other values"
    return None


def probe_logprobs(model: nn.Module, ids: list[int]) -> list[float]:
    """Return the log-probability of each token but the first. The run record stores these to verify a merge.

    For a classifier, return its score at each token.
    """
    tokens = torch.tensor([ids], device=base_model(model).get_input_embeddings().weight.device)
    with inference(model):
        if is_classifier(base_model(model)):
            return token_scores(model, tokens).flatten().tolist()
        logits = model(input_ids=tokens, use_cache=False).logits[0, :-1]
    return logits.float().log_softmax(-1).gather(-1, tokens[0, 1:, None].to(logits.device)).flatten().tolist()


def probe_ids(tokenizer: Any) -> list[int]:
    """Return the token ids of a short text, or synthetic ids if the tokenizer maps most of it to the same tokens."""
    ids = tokenizer.encode(_PROBE_TEXT)[:_PROBE_TOKENS]
    return ids if 2 * len(set(ids)) > len(ids) else [7 * position % len(tokenizer) for position in range(_PROBE_TOKENS)]


def changed_base_weight(model: nn.Module, is_saved: Callable[[str, Tensor], bool]) -> str | None:
    """Return the name of a weight that differs from the stored base's, and that the adapter will not restore."""
    base = base_model(model)
    if not base.name_or_path:
        return None
    try:
        options = {"revision": stored_revision(base), "local_files_only": True}
        stored = _samples(base.name_or_path, options | {"trust_remote_code": base.is_remote_code()})
    except Exception:  # there is nothing to compare with, so the user must supply the base in any case
        return None
    for name, ours in base.named_parameters():
        if is_saved(name, ours):
            continue
        shape, values = stored.get(name := name.replace(".base_layer.", "."), (None, ours))
        if shape == ours.shape == whole_shape(ours) and ours.is_floating_point() and ours.element_size() > 1:
            casts = (values.to(dtype).float() for dtype in (torch.float32, torch.bfloat16, torch.float16))
            if not any(torch.equal(each, _sample(ours)) for each in casts):
                return name
    return None


def _samples(name: str, options: Mapping[str, Any]) -> dict[str, tuple[torch.Size, Tensor]]:
    def reduce(value: Tensor) -> nn.Parameter:
        reduced = placeholder(value)
        setattr(reduced, _SAMPLE, _sample(value))
        return reduced

    with ExitStack() as stack, seeded(0), loading_whole(), loading_reduced(reduce):  # loading may draw random numbers
        if is_progress_bar_enabled():
            stack.callback(enable_progress_bar)
            disable_progress_bar()
        model = load_causal_lm(name, {"dtype": "auto", **options}, classifies=holds_classifier(name, options))
    tensors = model.state_dict(keep_vars=True).items()
    return {
        key: (each.shape, getattr(each, _SAMPLE) if hasattr(each, _SAMPLE) else _sample(each)) for key, each in tensors
    }


def _sample(tensor: Tensor) -> Tensor:
    """Return evenly spaced values, with at least one from each row, such as a token's embedding.

    An odd stride reaches every column of a matrix whose width is a power of two.
    """
    values = tensor.detach().reshape(-1)
    width = tensor.size(-1) if tensor.dim() else 1
    stride = min(len(values) // _SAMPLED_VALUES, max(width - 2, 0)) | 1
    return values[::stride].to("cpu", torch.float32, copy=True)
