"""One forward pass: its samples, what to read off the model, and the loss to make of that."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise
from typing import Any, TypeAlias

import torch
from torch import Tensor

from umbel.config.options import require_choice
from umbel.modeling.vision import images_fault
from umbel.types import Prompt, Sample, Sequence, TeacherScores, joined

READS = ("entropy", "mean_logits", "is_top", "hidden_states", "heads", "teacher", "router_loss")


@dataclass(frozen=True)
class Scores:
    """What a model makes of completion tokens, in fp32. All is 0 wherever `mask` is false.

    In a pack's loss the tensors are `[samples, tokens, …]`, with gradient. From `score` they are `[tokens, …]`, on the
    CPU. A field is set only if its name was among those to `read`.

    Attributes:
        mask: The tokens that the policy wrote, without padding. It is always set, as is `logprobs`.
        mean_logits: Over the vocabulary. It has no gradient.
        hidden_states: What the output head gets when it predicts the token.
        heads: What each of the trainer's own heads makes of those. A pack always has them.
        router_loss: A mixture of experts' balancing loss, as one number for the pack.
        is_top: 1 where the token is the model's likeliest, and else 0. It has no gradient.
        divergence: From the teacher, as the pack's `beta` selects. It comes with `teacher`.
    """

    mask: Tensor
    logprobs: Tensor
    entropy: Tensor | None = None
    mean_logits: Tensor | None = None
    hidden_states: Tensor | None = None
    heads: Mapping[str, Tensor] = field(default_factory=dict)
    teacher: TeacherScores | None = None
    router_loss: Tensor | None = None
    is_top: Tensor | None = None
    divergence: Tensor | None = None

    @classmethod
    def of(cls, named: Mapping[str, Tensor], mask: Tensor, router_loss: Tensor | None = None) -> "Scores":
        """`named` has the fields by name, and the parts of one as in "heads/value"."""
        values = {name: masked(each, mask) for name, each in named.items()}

        def parts(owner: str) -> dict[str, Tensor]:
            return {name.partition("/")[2]: each for name, each in values.items() if name.startswith(f"{owner}/")}

        plain = {name: each for name, each in values.items() if "/" not in name}
        teacher = TeacherScores(**parts("teacher")) if parts("teacher") else None
        return cls(mask, **plain, heads=parts("heads"), teacher=teacher, router_loss=router_loss)


Loss: TypeAlias = Callable[[list[Sample], Scores], Tensor]


@dataclass(frozen=True)
class Pack:
    """The step's loss is the sum of `loss` over all packs of all ranks. An empty one keeps its rank in step.

    Attributes:
        read: Names of the fields of `Scores` that `loss` needs.
        temperature: Of the policy. By default, the config's.
        beta: Selects `Scores.divergence`: 0 is the forward KL, 1 the reverse KL, and Jensen-Shannon's lie between.
        unit_sizes: The lengths of the runs of `samples` that must stay together if the pack has to be split.
    """

    samples: list[Sample]
    loss: Loss
    read: Collection[str] = ()
    temperature: float | None = None
    beta: float = 1.0
    unit_sizes: tuple[int, ...] = ()

    @property
    def units(self) -> list[list[Sample]]:
        """A pack whose samples were not put there by `holding` is a single unit."""
        sizes = self.unit_sizes if sum(self.unit_sizes) == len(self.samples) else [len(self.samples)]
        return [self.samples[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]

    def holding(self, units: list[list[Sample]]) -> "Pack":
        """Return a pack like this one, with these samples."""
        return replace(self, samples=list(chain(*units)), unit_sizes=tuple(map(len, units)))


def check_reads(read: Collection[str]) -> None:
    if isinstance(read, str):
        raise TypeError(f"The names to read are the string {read!r}. Give a tuple of them, such as `({read!r},)`.")
    for name in read:
        require_choice("read", name, READS)


def masked(values: Tensor, mask: Tensor) -> Tensor:
    """`values` may have further axes than `mask`."""
    return torch.where(mask[(..., *[None] * (values.dim() - mask.dim()))], values, 0.0)


def as_sample(item: Any) -> Sample:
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
