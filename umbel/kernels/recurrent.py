"""The interface of convolution and scan layers whose input row holds parts of many sequences."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from umbel.utils.tensors import index_tensor

# A causal convolution whose input and output have shape `[1, channels, tokens]`.
Convolution: TypeAlias = Callable[[Tensor], Tensor]
# Takes `[sequences, tokens, …]` inputs and optional initial states. Returns the outputs and the final states.
ScanFunction: TypeAlias = Callable[[Sequence[Tensor], Tensor | None], tuple[Tensor, Tensor]]

_SHORT = 64  # scans work in chunks of about this many tokens, so anything shorter costs the same


class Scan(NamedTuple):
    """A layer's scan in two forms: `chunked` takes whole sequences, and `step` takes one token of each sequence.

    A token whose inputs are all zero must leave the state unchanged, because zeros are used as padding.
    """

    chunked: ScanFunction
    step: ScanFunction


class Recurrence(Protocol):
    """Convolutions and scans that give each token of a row the result that it would have in its own sequence."""

    def convolve(self, states: Tensor, reach: int, convolution: Convolution) -> Tensor:
        """Apply `convolution`, whose output at a token depends on the previous `reach` tokens."""

    def scan(self, inputs: Sequence[Tensor], scan: Scan) -> Tensor:
        """Apply `scan`. The inputs and the result have shape `[1, tokens, …]`."""


class Batches:
    """The spans of a row, grouped by length into zero-padded batches. Padding at most doubles a batch's cost.

    Args:
        spans: Ranges of token indices that together cover the row.
        stages: The stage of each span. Batches are ordered by stage, and each batch holds spans of one stage.

    Attributes:
        members: The indices of the spans in each batch.
    """

    def __init__(self, spans: Sequence[range], stages: Iterable[int], device: torch.device) -> None:
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for stage, number in sorted(zip(stages, range(len(spans)), strict=True)):
            groups[stage, (max(len(spans[number]), _SHORT) - 1).bit_length()].append(number)
        self.members = list(groups.values())
        self._shapes = [(len(group), max(len(spans[number]) for number in group)) for group in self.members]
        cells = np.concatenate(
            [
                np.pad(np.arange(spans[number].start, spans[number].stop) + 1, (0, longest - len(spans[number])))
                for group, (_, longest) in zip(self.members, self._shapes, strict=True)
                for number in group
            ]
        )
        self._cells = index_tensor(cells, device)
        self._places = index_tensor(np.argsort(cells)[np.count_nonzero(cells == 0) :], device)

    def split(self, inputs: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
        """Split the inputs into batches.

        All batches share one gather, because each gather allocates a row-sized gradient in the backward pass.
        """
        sizes = [count * longest for count, longest in self._shapes]
        parts = [prepend_zeros(each[0]).index_select(0, self._cells).split(sizes) for each in inputs]
        return [tuple(each[number].unflatten(0, shape) for each in parts) for number, shape in enumerate(self._shapes)]

    def join(self, outputs: Sequence[Tensor]) -> Tensor:
        return torch.cat([each.flatten(0, 1) for each in outputs]).index_select(0, self._places)[None]


def prepend_zeros(rows: Tensor) -> Tensor:
    """Prepend a row of zeros, so that a gather can use index 0 for padding."""
    return torch.cat([rows.new_zeros(1, *rows.shape[1:]), rows])
