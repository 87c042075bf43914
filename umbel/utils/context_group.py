"""The ranks that share each forward pass under context parallelism, and their differentiable collectives."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from umbel.tree import Integers
from umbel.utils.distributed import lasting_group
from umbel.utils.tensors import index_tensor

T = TypeVar("T")


@dataclass(frozen=True)
class ContextGroup:
    """A group of `size` consecutive ranks, of which this process is number `rank`.

    All of them must make the same calls in the same order, in the backward pass too. A group of one needs no process
    group.
    """

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls, size: int, device: torch.device, timeout: float) -> "ContextGroup":
        """Divide the world into groups of `size` that wait up to `timeout` seconds. All ranks call this together."""
        if size == 1:
            return cls()
        for group in _device_group(size, device.type), _host_group(size):
            group.set_timeout(timedelta(seconds=timeout))  # A new group does not inherit the default group's.
        return cls(dist.get_rank() % size, size)

    def own_slice(self, length: int) -> slice:
        """Return this rank's part of a row whose length is a multiple of `size`."""
        return slice(length // self.size * self.rank, length // self.size * (self.rank + 1))

    def gather(self, value: T) -> list[T]:
        """Return each rank's value. The values travel through host memory."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, _host_group(self.size))
        return values

    def swap(self, parts: Tensor) -> Tensor:
        """Send `parts[i]` to rank i, and return the parts that each rank sent to this one."""
        return _swap(parts)

    def sum(self, values: Tensor) -> Tensor:
        """Return the sum of `values` over the ranks."""
        return values if self.size == 1 else self.swap(values.expand(self.size, *values.shape)).sum(0)

    def fetch(self, rows: Tensor, counts: Sequence[int], wanted: Sequence[Integers]) -> Tensor:
        """Return chosen rows of the concatenation of all ranks' `rows`.

        Args:
            counts: The number of rows that each rank adds to the concatenation.
            wanted: For each rank, the indices of the rows that it gets.
        """
        if self.size == 1:
            return rows.index_select(0, index_tensor(wanted[0], rows.device))
        ends = np.cumsum(counts)
        holders = [np.searchsorted(ends, each, side="right") for each in wanted]
        start = ends[self.rank] - counts[self.rank]
        sent = [each[held == self.rank] - start for each, held in zip(wanted, holders, strict=True)]
        outgoing = rows.index_select(0, index_tensor(np.concatenate(sent), rows.device))
        incoming = np.bincount(holders[self.rank], minlength=self.size).tolist()
        received = _Exchange.apply(outgoing, list(map(len, sent)), incoming)
        order = np.argsort(np.argsort(holders[self.rank], kind="stable"))
        return received.index_select(0, index_tensor(order, rows.device))


def _device_group(size: int, kind: str) -> Any:
    def make() -> Any:
        mesh = init_device_mesh(kind, (dist.get_world_size() // size, size), mesh_dim_names=("data", "context"))
        return mesh.get_group("context")

    return lasting_group(("context", kind, size), make)


def _host_group(size: int) -> Any:
    return lasting_group(("context", size), lambda: dist.new_subgroups(size, backend="gloo")[0])


def _all_to_all(rows: Tensor, outgoing: list[int], incoming: list[int]) -> Tensor:
    received = rows.new_empty(sum(incoming), *rows.shape[1:])
    dist.all_to_all_single(
        received, rows.contiguous(), incoming, outgoing, _device_group(len(outgoing), rows.device.type)
    )
    return received


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, outgoing: list[int], incoming: list[int]) -> Tensor:
        ctx.way_back = incoming, outgoing
        return _all_to_all(rows, outgoing, incoming)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _all_to_all(gradient, *ctx.way_back), None, None


# As a custom operator, this collective does not break the graph of a compiled layer.
@torch.library.custom_op("umbel::swap", mutates_args=())
def _swap(parts: Tensor) -> Tensor:
    return _all_to_all(parts, [1] * len(parts), [1] * len(parts))


_swap.register_fake(lambda parts: parts.new_empty(parts.shape))
_swap.register_autograd(lambda _, gradient: _swap(gradient))
