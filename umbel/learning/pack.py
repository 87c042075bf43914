"""`Pack` and `Scores`: the samples and the loss of one forward pass, and the values that the pass computes."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise
from typing import Any, TypeAlias

import torch
from torch import Tensor

from umbel.config.options import require_choice
from umbel.kernels.bitmasks import allows
from umbel.modeling.vision import images_fault
from umbel.types import Prompt, Sample, Sequence, TeacherScores, joined

READS = ("entropy", "mean_logits", "is_top", "hidden_states", "heads", "teacher", "router_loss", "top_logprobs")


@dataclass(frozen=True)
class Scores:
    """A model's outputs for each completion token, in fp32. Every value is 0 where `mask` is false.

    In a pack's loss, the tensors have the shape `[samples, tokens, …]` and carry gradients. `score` returns them as
    `[tokens, …]` on the CPU. An optional field is set only if its name is in the `read` argument.

    Attributes:
        mask: True for the tokens that the policy wrote, and false for padding. This and `logprobs` are always set.
        mean_logits: The mean of the logits over the vocabulary. It has no gradient.
        hidden_states: The input of the output head at the position that predicts the token.
        heads: The output of each of the trainer's `heads` on those hidden states. In a pack's loss, it is always set.
        router_loss: The load-balancing loss of a mixture of experts, as one number for the whole pack.
        is_top: 1 where the token is the model's most likely one, and 0 elsewhere. It has no gradient.
        divergence: The divergence from the teacher that the pack's `beta` selects. Reading "teacher" sets it.
        top_logprobs: The log-probabilities of the tokens in `Completion.top`, if any sample has those.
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
    top_logprobs: Tensor | None = None

    @classmethod
    def of(cls, named: Mapping[str, Tensor], mask: Tensor, router_loss: Tensor | None = None) -> "Scores":
        """Build scores from tensors by field name. A nested field has a name such as "heads/value"."""
        values = {name: masked(each, mask) for name, each in named.items()}

        def parts(owner: str) -> dict[str, Tensor]:
            return {name.partition("/")[2]: each for name, each in values.items() if name.startswith(f"{owner}/")}

        plain = {name: each for name, each in values.items() if "/" not in name}
        teacher = TeacherScores(**parts("teacher")) if parts("teacher") else None
        return cls(mask, **plain, heads=parts("heads"), teacher=teacher, router_loss=router_loss)


Loss: TypeAlias = Callable[[list[Sample], Scores], Tensor]


@dataclass(frozen=True)
class Pack:
    """One unpadded micro-batch: the samples of a forward pass, and the loss to compute from their scores.

    The step's loss is the sum of `loss` over all packs on all ranks. An empty pack lets its rank take part in the
    collectives of the other ranks' passes.

    Attributes:
        read: The names of the fields of `Scores` that `loss` needs.
        temperature: The temperature of the policy's logits. Defaults to the config's.
        beta: Selects `Scores.divergence`. 0 is the forward KL, 1 is the reverse KL, and the values between them give
            generalized Jensen-Shannon divergences.
        unit_sizes: The sizes of the consecutive units of `samples`. A unit stays together if the pack has to be split.
    """

    samples: list[Sample]
    loss: Loss
    read: Collection[str] = ()
    temperature: float | None = None
    beta: float = 1.0
    unit_sizes: tuple[int, ...] = ()

    @property
    def units(self) -> list[list[Sample]]:
        """The samples, grouped into units. Without matching `unit_sizes`, which `holding` sets, they form one unit."""
        sizes = self.unit_sizes if sum(self.unit_sizes) == len(self.samples) else [len(self.samples)]
        return [self.samples[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]

    def holding(self, units: list[list[Sample]]) -> "Pack":
        """Return a copy of this pack that holds these units of samples."""
        return replace(self, samples=list(chain(*units)), unit_sizes=tuple(map(len, units)))


def check_reads(read: Collection[str]) -> None:
    if isinstance(read, str):
        raise TypeError(f"The names to read are the string {read!r}. Give a tuple of them, such as `({read!r},)`.")
    for name in read:
        require_choice("read", name, READS)


def masked(values: Tensor, mask: Tensor) -> Tensor:
    """Return `values` with 0 where `mask` is false. `values` may have more trailing dimensions than `mask`."""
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
        if (masks := sample.completion.allowed) is not None:
            tokens = zip(masks, sample.completion.id_array.tolist(), strict=True)
            if not all(mask is None or allows(mask, token) for mask, token in tokens):
                raise ValueError(
                    f"A sample of row {sample.prompt.index} has a token that its grammar did not allow. If a hook "
                    "changes a token, it must set that token's entry in `completion.allowed` to None."
                )
