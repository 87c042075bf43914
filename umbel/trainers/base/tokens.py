"""Checking the sequences that a user's code hands to a model."""

from collections.abc import Iterable
from typing import Any

from umbel.modeling.vision import images_fault
from umbel.types import Completion, Prompt, Sample, Sequence, TokenPair, joined


def as_sample(item: Any) -> Sample:
    if isinstance(item, TokenPair):
        return Sample(Prompt(item.prompt), Completion(item.completion))
    if isinstance(item, Sequence):
        return Sample.from_sequences(Prompt(item.prompt), [item])
    if not isinstance(item, Sample):
        raise TypeError(f"{item!r:.80} is not tokens. Give a `Sample`, or a `Sequence(prompt ids, completion ids)`.")
    return item


def as_unit(item: Any) -> list[Sample]:
    return list(map(as_sample, item if type(item) in (list, tuple) else [item]))


def check_tokens(
    samples: Iterable[Sample], vocabulary: int, context: int | None, image_token: int | None = None
) -> None:
    for sample in samples:
        sample.check_lengths()
        for sequence in sample.pairs:
            name, parts = f"A sample of row {sample.prompt.index}", (sequence.prompt, sequence.completion)
            if not len(sequence.prompt):
                raise ValueError(f"{name} has no prompt, so nothing predicts its first token. Give it at least one id.")
            low, high = (pick(pick(part.min(), part.max()) for part in parts if len(part)) for pick in (min, max))
            if not 0 <= low <= high < vocabulary:
                raise ValueError(
                    f"{name} has token ids from {low} to {high}, but the model knows only 0 to {vocabulary - 1}. Use "
                    "the model's own tokenizer, and no padding."
                )
            has_images = sequence.images or image_token is not None
            if has_images and (fault := images_fault(joined(sequence), sequence.images, image_token)):
                raise ValueError(f"{name} {fault}")
            if context is not None and sequence.length > context:
                raise ValueError(
                    f"{name} has {sequence.length} tokens, more than the model's context of {context}. End the "
                    "completion earlier."
                )
