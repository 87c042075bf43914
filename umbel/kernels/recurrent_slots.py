"""Convolutions and scans that keep their states in cache slots between forward passes.

A decoding step supports CUDA graph capture.
"""

from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from umbel.kernels.recurrent import Batches, Convolution, Scan
from umbel.utils.tensors import index_tensor


class Pieces:
    """The layout of a row that concatenates pieces of different sequences. It can be reused across forward passes."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.spans = [range(*span) for span in pairwise([0, *accumulate(lengths)])]
        self.is_step, self._device = max(lengths) == 1, device
        self._extensions: dict[int, list[Tensor]] = {}

    @cached_property
    def batches(self) -> Batches:
        return Batches(self.spans, [0] * len(self.spans), self._device)

    @cached_property
    def members(self) -> list[Tensor]:
        return [index_tensor(each, self._device) for each in self.batches.members]

    def extended(self, reach: int) -> list[Tensor]:
        """Return three index tensors for a row in which each piece is preceded by its `reach` cached tokens.

        The first builds that extended row from the concatenation of all cached tokens and the input row. The second
        locates the input tokens in the extended row, and the third locates each piece's last `reach` tokens.
        """
        if reach not in self._extensions:
            cells, places, tails, row = [], [], [], reach * len(self.spans)
            for number, span in enumerate(self.spans):
                own, stop = np.arange(span.start, span.stop), span.stop + reach * (number + 1)
                cells += [reach * number + np.arange(reach), row + own]
                places.append(own + reach * (number + 1))
                tails.append(np.arange(stop - reach, stop))
            self._extensions[reach] = [
                index_tensor(np.concatenate(each), self._device) for each in (cells, places, tails)
            ]
        return self._extensions[reach]


class SlotRecurrence:
    """The `Recurrence` of one forward pass in the decoding engine.

    Args:
        sources: The slot from which each piece reads its initial state.
        targets: The slot to which each piece writes its final state.
        pools: One `[slots, …]` state tensor per convolution or scan of the pass, in call order. The first pass appends
            them, filled with zeros.
    """

    def __init__(self, pieces: Pieces, sources: Tensor, targets: Tensor, pools: list[Tensor], slots: int) -> None:
        self._pieces, self._sources, self._targets, self._pools, self._slots = pieces, sources, targets, pools, slots
        self._calls = 0

    def convolve(self, states: Tensor, reach: int, convolution: Convolution) -> Tensor:
        if self._calls == len(self._pools):
            self._pools.append(states.new_zeros(self._slots, reach, states.size(1)))
        pool, (cells, places, tails) = self._pools[self._calls], self._pieces.extended(reach)
        self._calls += 1
        row = torch.cat([pool.index_select(0, self._sources).flatten(0, 1), states[0].T]).index_select(0, cells)
        pool.index_copy_(0, self._targets, row.index_select(0, tails).view(len(self._targets), reach, row.size(1)))
        return convolution(row.T[None])[0].T.index_select(0, places).T[None]

    def scan(self, inputs: Sequence[Tensor], scan: Scan) -> Tensor:
        if self._calls == len(self._pools):
            _, state = scan.step([each[:, :1] for each in inputs], None)
            self._pools.append(state.new_zeros(self._slots, *state.shape[1:], dtype=torch.float32))
        pool, pieces = self._pools[self._calls], self._pieces
        self._calls += 1
        if pieces.is_step:
            output, last = scan.step([each.transpose(0, 1) for each in inputs], pool.index_select(0, self._sources))
            pool.index_copy_(0, self._targets, last.float())
            return output.transpose(0, 1)
        outputs = []
        for members, batch in zip(pieces.members, pieces.batches.split(inputs), strict=True):
            output, last = scan.chunked(batch, pool.index_select(0, self._sources[members]))
            pool.index_copy_(0, self._targets[members], last.float())
            outputs.append(output)
        return pieces.batches.join(outputs)
