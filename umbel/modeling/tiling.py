"""The tiled MLP, which runs on slices of the row and recomputes each slice in the backward pass."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from umbel.kernels.compiler import Compiler

TILES = 8  # More tiles would save little, because attention then takes most of a layer's memory.
_NAMES = ("mlp", "feed_forward")


def dense_mlps(layer: nn.Module) -> dict[str, nn.Module]:
    """Return the layer's MLPs by name.

    A mixture of experts is left out, because its router's logits are read once for the whole row.
    """

    def is_dense(mlp: nn.Module) -> bool:
        return not any("expert" in name for name, _ in mlp.named_parameters())

    return {name: child for name, child in layer.named_children() if name in _NAMES and is_dense(child)}


@contextmanager
def tiled_mlps(layers: Iterable[nn.Module], compiler: Compiler | None = None) -> Iterator[None]:
    """Within this context, run the dense MLPs of `layers` in tiles, which `compiler` compiles if it is given."""
    call = replace(compiler, specializes_floats=True)(_call) if compiler else _call
    found = [(layer, name, mlp) for layer in layers for name, mlp in dense_mlps(layer).items()]
    try:
        for layer, name, mlp in found:
            setattr(layer, name, _Tiled(mlp, call))
        yield
    finally:
        for layer, name, mlp in found:
            setattr(layer, name, mlp)


class _Tiled(nn.Module):
    """An MLP whose activations exist for one tile at a time.

    All tiles belong to one autograd graph, so their gradients are summed before DDP or FSDP2 reduces them.
    """

    def __init__(self, mlp: nn.Module, call: Callable[[nn.Module, Tensor], Tensor]) -> None:
        super().__init__()
        self.mlp, self._call = mlp, call

    @torch.compiler.disable  # Within the layer's graph, the compiler would be free to run all tiles at once.
    def forward(self, hidden: Tensor) -> Tensor:
        length = hidden.size(-2)
        count = max(min(TILES, length // 2), 1)  # A tile of one token would need a graph of its own.
        tiles = hidden.split([(length + number) // count for number in range(count)], dim=-2)
        return torch.cat([checkpoint(self._run, tile, use_reentrant=False) for tile in tiles], dim=-2)

    def _run(self, tile: Tensor) -> Tensor:
        # The compiler would guard on the offset and the strides of a view.
        return self._call(self.mlp, tile.clone(memory_format=torch.contiguous_format))


def _call(mlp: nn.Module, tile: Tensor) -> Any:
    return mlp(tile)
