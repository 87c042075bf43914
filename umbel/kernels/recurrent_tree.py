"""Differentiable convolutions and scans over a prefix tree. Each branch starts from its parent's final state."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from umbel.kernels.recurrent import Batches, Convolution, Scan, prepend_zeros
from umbel.tree import PrefixTree
from umbel.utils.tensors import index_tensor


class TreeRecurrence:
    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree, self._device = tree, device
        self._extensions: dict[int, tuple[Tensor, Tensor]] = {}

    def convolve(self, states: Tensor, reach: int, convolution: Convolution) -> Tensor:
        """Run the convolution once, over a row in which each run is preceded by its last `reach` ancestor tokens."""
        if reach not in self._extensions:
            self._extensions[reach] = self._extended(reach)
        cells, places = self._extensions[reach]
        output = convolution(prepend_zeros(states[0].T).index_select(0, cells).T[None])
        return output[0].T.index_select(0, places).T[None]

    def scan(self, inputs: Sequence[Tensor], scan: Scan) -> Tensor:
        nodes, outputs = self._tree.nodes, []
        states: dict[int, Tensor] = {}
        for members, batch in zip(self._batches.members, self._batches.split(inputs), strict=True):
            parents = [nodes[number].parent for number in members]
            output, last = scan.chunked(batch, None if parents[0] < 0 else torch.stack([states[n] for n in parents]))
            states.update(zip(members, last.unbind(), strict=True))
            outputs.append(output)
        return self._batches.join(outputs)

    @cached_property
    def _batches(self) -> Batches:
        """The nodes in batches ordered by depth. Leaves other than roots come last, so they form few large batches."""
        nodes = self._tree.nodes
        depths: list[int] = []
        for node in nodes:
            depths.append(0 if node.parent < 0 else depths[node.parent] + 1)
        parents = {node.parent for node in nodes}
        stages = [depth if number in parents or not depth else len(nodes) for number, depth in enumerate(depths)]
        return Batches([node.span for node in nodes], stages, self._device)

    def _extended(self, reach: int) -> tuple[Tensor, Tensor]:
        """Return the gather indices that build the extended row, and each original token's index in that row."""
        runs = self._tree.runs
        cells = [np.pad(run.places + 1, (reach, 0))[run.depth :] for run in runs]
        places = [np.arange(run.span.start, run.span.stop) + reach * number for number, run in enumerate(runs, 1)]
        return index_tensor(np.concatenate(cells), self._device), index_tensor(np.concatenate(places), self._device)
