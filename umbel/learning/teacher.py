"""Loading and placing teacher models, and checking that they share the student's tokenizer."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from umbel import types
from umbel.config.base import BaseConfig
from umbel.config.options import hint
from umbel.learning.parallelism import Parallelism
from umbel.losses import Head
from umbel.modeling.fast_paths import FastPaths
from umbel.modeling.sharding import reshard, weights_summary
from umbel.modeling.vision import Vision
from umbel.tree import Integers
from umbel.utils.language_models import require_language_model
from umbel.utils.models import base_model, inference, load_causal_lm, load_tokenizer, loading_whole, vocabulary_size
from umbel.utils.tensors import index_tensor

TeacherSource: TypeAlias = str | Path | nn.Module | Mapping[str, str | Path | nn.Module]
TEACHER_ID = "teacher_id"
FILLER = types.Sequence([0], [0])  # A rank without sequences runs this, to take part in the collectives.


class Teacher:
    """A frozen teacher that is placed like the student, or several from which each row's `teacher_id` picks one.

    Attributes:
        model: The teacher, or a dict of teachers by id.
        scorer: The scorer of the first teacher.
        sampled_from: The model or replica that a sampler can mix with the policy. It is None for a dict of teachers.
        vocabulary: The size of the smallest vocabulary among the teachers.
    """

    def __init__(
        self, model: nn.Module | Mapping[str, nn.Module], parallelism: Parallelism, vision: Vision | None = None
    ) -> None:
        models = {name: parallelism.unsharded(each) for name, each in teachers_by_id(model).items()}
        self.model = dict(models) if isinstance(model, Mapping) else models[""]
        self.summary = ", ".join(weights_summary(each.parameters()) for each in models.values())
        self.vocabulary = min(map(vocabulary_size, models.values()))
        self.sampled_from = None
        if not isinstance(self.model, Mapping):
            self.sampled_from = parallelism.replica(self.model) or base_model(self.model)
        for each in models.values():
            parallelism.place_frozen(each)
        self.scorers = {name: parallelism.scorer(each, trains=False, vision=vision) for name, each in models.items()}
        self.scorer, self._all_run = next(iter(self.scorers.values())), parallelism.passes_are_collective

    @property
    def fast_paths(self) -> FastPaths:
        named = [
            scorer.fast_paths.of(f"teacher/{name}" if name else "teacher") for name, scorer in self.scorers.items()
        ]
        return FastPaths({name: path for paths in named for name, path in paths.items()})

    def longest_pairs(self, sample: types.Sample) -> list[types.Sequence]:
        """Return the sample's sequences as the student or the teacher reads them, whichever are longer."""
        return sample.pairs

    def heads(
        self,
        sequences: Sequence[types.Sequence],
        samples: Sequence[types.Sample],
        tokens: Sequence[Integers],
        temperature: float,
    ) -> list[tuple[Head, Tensor]]:
        """Run each teacher's backbone on its sequences, and return its output head for comparison with the student's.

        Each head comes with the indices of its tokens among those that this rank reads.

        Args:
            samples: The sample of each sequence. It is empty if `sequences` holds only `FILLER`.
            tokens: The indices of the completion tokens that each rank of the context-parallel group reads.
        """
        ids = [next(iter(self.scorers))] * len(sequences)
        if isinstance(self.model, Mapping) and samples:
            check_teacher_ids(self.scorers, rows := [sample.prompt.row for sample in samples])
            ids = [row[TEACHER_ID] for row in rows]
        lengths, heads = [len(each.completion) for each in sequences], []
        for name, scorer in self.scorers.items():
            own = [each for each, chosen in zip(sequences, ids, strict=True) if chosen == name]
            if not own and not self._all_run:
                continue
            is_own = np.repeat([chosen == name for chosen in ids], lengths)
            parts = [(np.cumsum(is_own) - 1)[each[is_own[each]]] for each in tokens]
            with inference(scorer.model), scorer.active():
                head = scorer.at(temperature).head(
                    own or [FILLER], [each if len(each) else np.zeros(1, int) for each in parts]
                )
            reshard(scorer.model)
            if len(indices := np.flatnonzero(is_own[tokens[scorer.group.rank]])):
                heads.append((head.at(temperature, self.vocabulary), index_tensor(indices, head.hidden.device)))
        return heads


def teachers_by_id(teachers: Any) -> dict[str, Any]:
    """Return the teachers as a dict by id. A single teacher gets the id ""."""
    return dict(teachers) if isinstance(teachers, Mapping) else {} if teachers is None else {"": teachers}


def check_teacher_ids(ids: Iterable[str], rows: Iterable[Any]) -> None:
    ids = list(ids)
    for row in rows:
        if (chosen := row.get(TEACHER_ID) if isinstance(row, Mapping) else None) not in ids:
            raise ValueError(
                f"A row's {TEACHER_ID!r} is {chosen!r}. With a dict of teachers, give each row one of {ids} in that "
                f"column, and leave `remove_unused_columns` off.{hint(chosen, map(str, ids))}"
            )


def load_teacher(
    source: TeacherSource,
    tokenizer: PreTrainedTokenizerBase | None,
    student_tokenizer: PreTrainedTokenizerBase,
    args: BaseConfig,
) -> nn.Module | dict[str, nn.Module]:
    load, options = partial(_load, tokenizer, student_tokenizer, args), args.teacher_load_options
    if not isinstance(source, Mapping):
        return load(source, options)
    if not source:
        raise ValueError("The dict of teachers is empty. Give at least one, under its id.")
    if unknown := [name for name, each in options.items() if name not in source or not isinstance(each, Mapping)]:
        raise ValueError(
            f"`teacher_model_init_kwargs` holds {unknown[0]!r}. With a dict of teachers, it must map some of their "
            f"ids, {list(source)}, to keywords for `from_pretrained`."
        )
    return {name: load(each, dict(options.get(name, {}))) for name, each in source.items()}


def _load(
    tokenizer: PreTrainedTokenizerBase | None,
    student_tokenizer: PreTrainedTokenizerBase,
    args: BaseConfig,
    source: str | Path | nn.Module,
    options: dict[str, Any],
) -> nn.Module:
    if isinstance(source, nn.Module) and options:
        raise ValueError(
            "`teacher_model_init_kwargs` says how to load a teacher, but this one is already loaded. Give its name "
            "instead, or pass them to `from_pretrained` yourself."
        )
    options = {"trust_remote_code": args.trust_remote_code} | options
    load = partial(load_causal_lm, options=options, dtype=args.precision, sliced=args.shards_weights)
    with loading_whole():
        model = source if isinstance(source, nn.Module) else load(str(source))
    require_language_model(model, "teacher_model")
    _require_same_tokens(model, student_tokenizer, tokenizer or _stored_tokenizer(model, options))
    return model


def _stored_tokenizer(model: nn.Module, options: dict[str, Any]) -> PreTrainedTokenizerBase | None:
    if not (name := base_model(model).name_or_path):
        return None  # The model was built in memory.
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
