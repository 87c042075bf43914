"""The model that a student learns from: loading it, checking that it speaks the same tokens, and placing it."""

import warnings
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedTokenizerBase

from umbel.losses import Head
from umbel.modeling.sharding import reshard
from umbel.modeling.vision import Vision
from umbel.trainers.base.config import BaseConfig
from umbel.trainers.base.inputs import weights_summary
from umbel.trainers.base.parallelism import Parallelism
from umbel.types import Tokens
from umbel.utils.models import base_model, inference, load_causal_lm, load_tokenizer, loading_whole, vocabulary_size


class Teacher:
    """A frozen model, placed as the student is.

    Attributes:
        sampled_from: What a sampler can mix in.
    """

    def __init__(self, model: nn.Module, parallelism: Parallelism, vision: Vision | None = None) -> None:
        self.model = parallelism.unsharded(model)
        self.summary = weights_summary(self.model.parameters())
        self.sampled_from = parallelism.replica(self.model) or base_model(self.model)
        parallelism.place_frozen(self.model)
        self.scorer = parallelism.scorer(self.model, trains=False, vision=vision)

    def head(self, sequences: Sequence[Tokens], temperature: float) -> Head:
        """Run its backbone, so that its head can be read beside the student's."""
        with inference(self.model), self.scorer.active():
            head = self.scorer.at(temperature).head(sequences)
        reshard(self.model)
        return head


def load_teacher(
    source: str | Path | nn.Module,
    tokenizer: PreTrainedTokenizerBase | None,
    student_tokenizer: PreTrainedTokenizerBase,
    args: BaseConfig,
) -> nn.Module:
    if isinstance(source, nn.Module) and args.teacher_load_options:
        raise ValueError(
            "`teacher_model_init_kwargs` says how to load a teacher, but this one is already loaded. Give its name "
            "instead, or pass them to `from_pretrained` yourself."
        )
    options = {"trust_remote_code": args.trust_remote_code} | args.teacher_load_options
    load = partial(load_causal_lm, options=options, dtype=args.precision, sliced=args.shards_weights)
    with loading_whole():
        model = source if isinstance(source, nn.Module) else load(str(source))
    _require_same_tokens(model, student_tokenizer, tokenizer or _stored_tokenizer(model, options))
    return model


def _stored_tokenizer(model: nn.Module, options: dict[str, Any]) -> PreTrainedTokenizerBase | None:
    if not (name := base_model(model).name_or_path):
        return None  # it was built in memory
    try:
        return load_tokenizer(model, "teacher_processing_class", **options)
    except (OSError, ValueError):
        warnings.warn(
            f"The teacher {name!r} has no tokenizer stored with it, so it is taken to have the student's. To have "
            "that checked, pass `teacher_processing_class`.",
            stacklevel=2,
        )
        return None


def _require_same_tokens(
    model: nn.Module, student: PreTrainedTokenizerBase, teacher: PreTrainedTokenizerBase | None
) -> None:
    ours = {number: token for token, number in student.get_vocab().items()}
    theirs = ours if teacher is None else {number: token for token, number in teacher.get_vocab().items()}
    theirs = {number: theirs.get(number) for number in range(vocabulary_size(model))}
    if not (differing := sorted(number for number, token in ours.items() if theirs.get(number) != token)):
        return
    example = (
        f"id {differing[0]} is {ours[differing[0]]!r} to the student and {theirs.get(differing[0])!r} to the teacher"
    )
    if set(differing) <= student.added_tokens_decoder.keys():
        warnings.warn(
            f"The teacher reads some special tokens differently: {example}. Keep those out of prompts.", stacklevel=2
        )
        return
    raise ValueError(
        f"The teacher and the student have different tokenizers: {len(differing)} ids differ, and {example}. "
        "Distillation compares them token by token, so choose a teacher from the student's family."
    )
