"""Sequence classifiers that put a linear head on a causal backbone, which is what `RewardTrainer` trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, PreTrainedModel, PreTrainedTokenizerBase

HEAD = "score"  # transformers gives the head this name in the classifiers of all causal models
TEXT_END = "umbel_text_end_id"  # the config attribute that holds the token which training appended to plain texts
NO_CLASSIFIER = (
    "transformers has no classifier that puts a linear head on the backbone of {}, so the reward model could not be "
    "loaded again. Choose another model."
)

_LOADING_STATE = ("is_quantized", "is_loaded_in_", "hf_quantizer", "quantization_method", "hf_device_map")


def is_classifier(model: Any) -> bool:
    return isinstance(getattr(model, HEAD, None), nn.Module) and model.get_output_embeddings() is None


def output_head(model: Any) -> Any:
    """Return the LM head of a language model, or the linear head of a classifier."""
    return getattr(model, HEAD) if is_classifier(model) else model.get_output_embeddings()


def as_classifier(model: Any) -> nn.Module:
    """Return a classifier with one label, or raise. A causal language model gets a new head on its own backbone."""
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    if isinstance(base, PreTrainedModel) and base.can_generate():
        if getattr(model, "peft_config", None):
            raise ValueError("`model` has an adapter for a language model. Merge it first, as with `umbel merge`.")
        model = base = _with_new_head(base)
    if not is_classifier(base) or "SequenceClassification" not in type(base).__name__:
        raise ValueError(
            f"`model` is a {type(base).__name__}, which has no `{HEAD}` head on its last token. An encoder such as "
            "BERT reads in both directions, so a pair cannot share its prompt. Use a causal language model, or its "
            "sequence classifier."
        )
    require_one_label(base.config.num_labels, "`model`")
    if not any(each.requires_grad for each in output_head(base).parameters()) and model is not base:
        raise ValueError(
            f"The adapter of `model` leaves its `{HEAD}` head frozen. Create it with `task_type='SEQ_CLS'`, and load a "
            "saved one with `is_trainable=True`."
        )
    return model


def require_one_label(labels: int, subject: str) -> None:
    if labels != 1:
        raise ValueError(
            f"{subject} is a classifier with {labels} labels, but a reward model has one. Load it yourself with "
            "`num_labels=1` and `ignore_mismatched_sizes=True`, and pass the model."
        )


def _with_new_head(model: PreTrainedModel) -> PreTrainedModel:
    config, backbone, classifier = model.config, model.base_model, None
    if type(config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        config.num_labels = 1  # The layers hold this config, so the classifier must share it.
        with torch.device("meta"):
            classifier = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)](config)
    if classifier is None or not is_classifier(classifier) or type(classifier.base_model) is not type(backbone):
        raise ValueError(NO_CLASSIFIER.format(type(model).__name__))
    setattr(classifier, classifier.base_model_prefix, backbone)
    place = model.get_output_embeddings().weight
    head = output_head(classifier).to(model.dtype).to_empty(device=place.device)
    for parameter in head.parameters():
        nn.init.normal_(parameter, std=getattr(config.get_text_config(), "initializer_range", None) or 0.02)
    vars(classifier).update({name: each for name, each in vars(model).items() if name.startswith(_LOADING_STATE)})
    return classifier.train(model.training)


def align_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, stops: tuple[int, ...]) -> None:
    """Give a classifier and its tokenizer the same pad token, and record the token that ends a plain text.

    A classifier reads its last token that is not padding, and an adapter is saved without a config. The config's own
    pad id is therefore kept. Otherwise the pad token is a special token that is none of `stops`, so that a base model
    without a pad id reads the same position. If there is no such token, the model cannot take padded batches.
    """
    config = model.config.get_text_config()
    special = [number for number, token in tokenizer.added_tokens_decoder.items() if token.special]
    pad = getattr(config, "pad_token_id", None)
    if pad not in special:
        candidates = (tokenizer.pad_token_id, tokenizer.unk_token_id, *reversed(special))
        pad = next((each for each in candidates if each in special and each not in stops), None)
    config.pad_token_id, tokenizer.pad_token = pad, None if pad is None else tokenizer.convert_ids_to_tokens(pad)
    setattr(model.config, TEXT_END, tokenizer.eos_token_id)


@contextmanager
def watching_head(model: PreTrainedModel) -> Iterator[dict[str, Tensor]]:
    """Yield a dict in which each forward pass leaves the head's input as "states" and its output as "scores".

    Both cover all tokens, whereas the classifier itself returns only each row's last score.
    """
    seen: dict[str, Tensor] = {}
    config = model.config.get_text_config()
    pad = getattr(config, "pad_token_id", None)
    config.pad_token_id = pad or 0  # The classifier's pooling, whose result is not used, would refuse a batch.
    try:
        with output_head(model).register_forward_hook(lambda _, args, out: seen.update(states=args[0], scores=out)):
            yield seen
    finally:
        config.pad_token_id = pad


@contextmanager
def states_as_logits(model: PreTrainedModel) -> Iterator[None]:
    """Make a classifier return each token's hidden state as `logits`, which is what the start-up checks compare."""
    with (
        watching_head(model) as seen,
        model.register_forward_hook(lambda _module, _args, output: type(output)(logits=seen["states"])),
    ):
        yield


def token_scores(model: Any, input_ids: Tensor) -> Tensor:
    """Return a classifier's score at each token, as `[rows, tokens, 1]`. The model may have an adapter."""
    with watching_head(model.get_base_model() if hasattr(model, "get_base_model") else model) as seen:
        model(input_ids=input_ids, use_cache=False)
    return seen["scores"].float()
