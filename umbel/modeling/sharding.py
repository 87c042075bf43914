"""Reading and writing weights alike whether they are whole, or sharded by FSDP2 or DeepSpeed ZeRO-3.

On sharded weights all but `local` are collectives: every rank must make the same calls in the same order.
"""

import copy
import hashlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from umbel.utils import slices

_TENSORS, _ELEMENTS = 8, 1024  # enough to tell two models apart, and quick at any size


def is_sharded(model: nn.Module) -> bool:
    return isinstance(model, FSDPModule) or any(map(_is_partitioned, model.parameters()))


def gathered(parameters: Iterable[Tensor], writes: bool = False) -> AbstractContextManager[Any]:
    """Make ZeRO-3's parameters whole meanwhile. A model that loads under it is partitioned from the start."""
    if not (partitioned := [each for each in parameters if _is_partitioned(each) and (writes or not each.numel())]):
        return nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters(partitioned, modifier_rank=0 if writes else None)


def reshard(model: nn.Module) -> None:
    """Drop the gathered, perhaps rounded, weights that FSDP2 keeps after a forward pass without gradient."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The state dict, with the very tensors that the engine keeps."""
    reshard(model)
    return model.state_dict(keep_vars=True)


def whole(tensor: Tensor) -> Tensor:
    if slices.is_sliced(tensor):
        return slices.joined(tensor)
    if isinstance(tensor, DTensor):
        return cast(DTensor, tensor.detach().to(tensor.device_mesh.device_type)).full_tensor()
    with gathered([tensor]):
        return tensor.detach().clone() if _is_partitioned(tensor) else tensor.detach()


def whole_copy(model: nn.Module, shared: Iterable[Tensor] = ()) -> nn.Module:
    """A frozen copy that has the very parameters `shared`. Partitioned ones come to the host, one at a time."""
    gathered_ones = {id(each): nn.Parameter(whole(each).cpu()) for each in filter(_is_partitioned, model.parameters())}
    return copy.deepcopy(model, memo=gathered_ones | {id(each): each for each in shared}).requires_grad_(False)


def sliced_copy(model: nn.Module) -> nn.Module:
    """A frozen copy that waits to be sharded. What is sliced or partitioned in `model` is sliced in it."""
    memo = {id(each): slices.sliced(each) for each in filter(slices.is_sliced, model.parameters())}
    for each in filter(_is_partitioned, model.parameters()):
        value = whole(each)
        memo[id(each)] = slices.sliced(value) if value.is_floating_point() else nn.Parameter(value.cpu(), False)
    return copy.deepcopy(model, memo=memo).requires_grad_(False)


def local(tensor: Tensor) -> Tensor:
    """This rank's part."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else getattr(tensor, "ds_tensor", tensor)).detach()


@torch.no_grad()
def assign(tensor: Tensor, value: Tensor) -> None:
    """Overwrite `tensor` with the whole `value`, which is the same on every rank."""
    if isinstance(tensor, DTensor):
        value = distribute_tensor(value, tensor.device_mesh, tensor.placements, src_data_rank=None)
    with gathered([tensor], writes=True):
        tensor.copy_(value)


@torch.no_grad()
def broadcast_weights(model: nn.Module, device: torch.device) -> None:
    """Give every rank the main one's weights. To save host memory, FSDP2 may have loaded them only there."""
    for tensor in dict.fromkeys(model.state_dict(keep_vars=True).values()):
        if not slices.is_sliced(tensor):
            dist.broadcast(sent := tensor.detach().to(device).contiguous(), src=0)
            tensor.copy_(sent)


def shard_sliced(model: nn.Module, shard: Callable[[], object], on_host: bool = False) -> None:
    """Let `shard` apply FSDP2 to the shapes of the sliced weights, then turn those into shards one at a time."""
    waiting = {name: each for name, each in model.state_dict(keep_vars=True).items() if slices.is_sliced(each)}
    empty = {each: nn.Parameter(torch.empty_like(each, device="meta"), each.requires_grad) for each in waiting.values()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in empty:
                setattr(module, name, empty[parameter])
    shard()
    places, shards = named_tensors(model), {}
    for name, parameter in waiting.items():
        if parameter not in shards:  # a tied weight comes once
            place = cast(DTensor, places[name])
            value = slices.joined(parameter).to(place.dtype)
            slices.release(parameter)
            own = distribute_tensor(value, place.device_mesh, place.placements, src_data_rank=None).clone()
            shards[parameter] = nn.Parameter(own.cpu() if on_host else own, parameter.requires_grad)
    model.load_state_dict({name: shards[each] for name, each in waiting.items()}, strict=False, assign=True)


def shard_frozen(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Shard a model that only ever runs forward, to compute in `dtype`. FSDP2 does that under either engine."""
    precision = MixedPrecisionPolicy(param_dtype=dtype)
    layers = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}

    def shard() -> None:
        for module in reversed(list(model.modules())):
            if module is model or type(module).__name__ in layers:
                fully_shard(module, mp_policy=precision)

    shard_sliced(model, shard)


@dataclass
class Bundle:
    """Carries tensors out of a module, as one if it `joins` them.

    ZeRO-3 takes a step for each output that gets a gradient, and ranks would differ in which ones do.
    """

    joins: bool
    _shapes: list[torch.Size] = field(default_factory=list)

    def wrap(self, tensors: Sequence[Tensor]) -> tuple[Tensor, ...]:
        self._shapes = [tensor.shape for tensor in tensors]
        return (torch.cat([tensor.flatten() for tensor in tensors]),) if self.joins else tuple(tensors)

    def unwrap(self, wrapped: Sequence[Tensor]) -> tuple[Tensor, ...]:
        if not self.joins:
            return tuple(wrapped)
        parts = wrapped[0].split([shape.numel() for shape in self._shapes])
        return tuple(part.view(shape) for part, shape in zip(parts, self._shapes, strict=True))


def _is_partitioned(tensor: Tensor) -> bool:
    return hasattr(tensor, "ds_id")


def weights_summary(parameters: Iterable[Tensor], dtype: torch.dtype = torch.bfloat16) -> str:
    """Return a checksum of a sample of the weights, rounded to `dtype`. Under sharding, every rank must call this."""
    tensors, digest = list(parameters), hashlib.blake2b(digest_size=4)
    for tensor in tensors[:: len(tensors) // _TENSORS + 1]:
        values = whole(tensor).flatten()
        digest.update(values[:: len(values) // _ELEMENTS + 1].to(dtype).float().cpu().numpy().tobytes())
    return f"weights with the checksum {digest.hexdigest()}"
