"""What a layer that carries state from token to token asks for, when its row holds pieces of many sequences."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from umbel.utils.tensors import index_tensor

# A causal convolution of `[1, channels, tokens]`, to the same shape.
Convolution: TypeAlias = Callable[[Tensor], Tensor]
# From `[sequences, tokens, …]` inputs and the first states, if any, to the outputs and the last states.
ScanFunction: TypeAlias = Callable[[Sequence[Tensor], Tensor | None], tuple[Tensor, Tensor]]

_SHORT = 64  # scans work in chunks of about this many tokens, so anything shorter costs the same


class Scan(NamedTuple):
    """A token whose inputs are all zero must leave the state as it is. `step` takes one token of each sequence."""

    chunked: ScanFunction
    step: ScanFunction


class Recurrence(Protocol):
    """Gives each token of a row the result that it would have in its own sequence."""

    def convolve(self, states: Tensor, reach: int, convolution: Convolution) -> Tensor:
        """`convolution` reads `reach` tokens back."""

    def scan(self, inputs: Sequence[Tensor], scan: Scan) -> Tensor:
        """Inputs and the result are `[1, tokens, …]`."""


class Batches:
    """Spans that cover a row, as batches that are padded with zeros to at most twice their size.

    Args:
        stages: For each span. Batches come in the order of these, and never mix two.

    Attributes:
        members: The numbers of each batch's spans.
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
        """One gather for all batches, since each would fill a whole row with zeros in the backward pass."""
        sizes = [count * longest for count, longest in self._shapes]
        parts = [after_zeros(each[0]).index_select(0, self._cells).split(sizes) for each in inputs]
        return [tuple(each[number].unflatten(0, shape) for each in parts) for number, shape in enumerate(self._shapes)]

    def join(self, outputs: Sequence[Tensor]) -> Tensor:
        return torch.cat([each.flatten(0, 1) for each in outputs]).index_select(0, self._places)[None]


def after_zeros(rows: Tensor) -> Tensor:
    """So that index 0 stands for no token."""
    return torch.cat([rows.new_zeros(1, *rows.shape[1:]), rows])
