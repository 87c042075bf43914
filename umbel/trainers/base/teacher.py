"""The model that a student learns from: loading it, checking that it speaks the same tokens, and consulting it."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from umbel.losses import Head, chunked_reverse_kl
from umbel.modeling.sharding import reshard
from umbel.scoring import Reader, Scorer
from umbel.scoring.readers import logprobs_alone, logprobs_and_entropy
from umbel.trainers.base.parallelism import Parallelism
from umbel.trainers.base.passes import Passes
from umbel.trainers.minillm.config import MiniLLMConfig
from umbel.types import TokenPair
from umbel.utils.models import base_model, inference, load_causal_lm, load_tokenizer, loading_whole, vocabulary_size


class Teacher:
    """A frozen model, placed as the student is.

    Attributes:
        sampled_from: What a sampler can mix in.
        sees_policy: Whether the student is compared with it at the temperature, and over the ids, that it samples by.
    """

    def __init__(
        self,
        source: str | Path | nn.Module,
        student: Scorer,
        student_tokenizer: PreTrainedTokenizerBase,
        tokenizer: PreTrainedTokenizerBase | None,
        passes: Passes,
        parallelism: Parallelism,
    ) -> None:
        args: Any = passes.args
        self.model = parallelism.loaded_whole(_load(source, args, parallelism.precision))
        _require_same_tokens(self.model, student_tokenizer, tokenizer or _stored_tokenizer(self.model, args))
        self.sampled_from = parallelism.replica(self.model) or base_model(self.model)
        parallelism.place_frozen(self.model)
        self._scorer: Scorer = passes.scorer(self.model, args.kd_temperature, args.cast_lm_head_to_fp32, trains=False)
        self.fast_paths = self._scorer.fast_paths
        self._temperature = args.kd_temperature
        self.packer = self._scorer.packer
        self.vocabulary = vocabulary_size(self.model)
        self.sees_policy = (
            student.temperature == self._temperature and vocabulary_size(student.model) <= self.vocabulary
        )

    def view(self, student: Head, targets: Tensor, pairs: Sequence[TokenPair]) -> Sequence[Tensor]:
        """Reads the student's log-probabilities as they are compared with the teacher's."""
        return logprobs_alone(student.at(self._temperature, self.vocabulary), targets, pairs)

    def reader(self, pairs: Sequence[TokenPair]) -> Reader:
        """Run the teacher's backbone on `pairs`, and return what reads the student's head beside the teacher's.

        That gives the policy's two usual scores, and then those of `TeacherScores`.
        """
        with inference(self.model), self._scorer.active():
            taught = self._scorer.head(pairs)
        reshard(self.model)

        def read(head: Head, targets: Tensor, pairs: Sequence[TokenPair]) -> Sequence[Tensor]:
            both = chunked_reverse_kl(head.at(self._temperature), taught, targets)
            own = both[:2] if self.sees_policy else logprobs_and_entropy(head, targets, pairs)
            return *own, both.teacher_logprobs, both.logprobs, both.reverse_kl

        return read


def _load(source: str | Path | nn.Module, args: MiniLLMConfig, precision: torch.dtype | None) -> nn.Module:
    options: Any = args.teacher_model_init_kwargs or {}
    if isinstance(source, nn.Module):
        if options:
            raise ValueError(
                "`teacher_model_init_kwargs` says how to load a teacher, but this one is already loaded. Give its name "
                "instead, or pass them to `from_pretrained` yourself."
            )
        return source
    with loading_whole():
        return load_causal_lm(str(source), {"trust_remote_code": args.trust_remote_code} | options, precision)


def _stored_tokenizer(model: nn.Module, args: MiniLLMConfig) -> PreTrainedTokenizerBase | None:
    if not (name := base_model(model).name_or_path):
        return None  # it was built in memory
    options: Any = args.teacher_model_init_kwargs or {}
    try:
        return load_tokenizer(
            model, "teacher_processing_class", **{"trust_remote_code": args.trust_remote_code} | options
        )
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
