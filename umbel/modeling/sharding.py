"""Functions that read and write weights in the same way whether they are unsharded or sharded by FSDP2 or ZeRO-3.

On sharded weights, every function except `local` is a collective, so all ranks must make the same calls in the same
order. A "partitioned" parameter is sharded by DeepSpeed ZeRO-3. A "sliced" parameter is split across ranks by
`umbel.utils.slices` until FSDP2 shards it.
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

_TENSORS, _ELEMENTS = 8, 1024  # the checksum's sample, which tells two models apart and is fast at any model size


def is_sharded(model: nn.Module) -> bool:
    return isinstance(model, FSDPModule) or any(map(_is_partitioned, model.parameters()))


def gathered(parameters: Iterable[Tensor], writes: bool = False) -> AbstractContextManager[Any]:
    """Return a context that gathers ZeRO-3's parameters. A model loaded under ZeRO-3 is partitioned from the start."""
    if not (partitioned := [each for each in parameters if _is_partitioned(each) and (writes or not each.numel())]):
        return nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters(partitioned, modifier_rank=0 if writes else None)


def reshard(model: nn.Module) -> None:
    """Free the gathered and possibly downcast weights that FSDP2 keeps after a forward pass without gradients."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict with the original tensor objects that FSDP2 or DeepSpeed updates, not detached views."""
    reshard(model)
    return model.state_dict(keep_vars=True)


def trained_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the entries of `named_tensors` that train. A tied weight appears only once."""
    names = {tensor: name for name, tensor in named_tensors(model).items() if tensor.requires_grad}
    return {name: tensor for tensor, name in names.items()}


def whole(tensor: Tensor) -> Tensor:
    """Return the full, detached value of a tensor that may be sharded."""
    if slices.is_sliced(tensor):
        return slices.joined(tensor)
    if isinstance(tensor, DTensor):
        return cast(DTensor, tensor.detach().to(tensor.device_mesh.device_type)).full_tensor()
    with gathered([tensor]):
        return tensor.detach().clone() if _is_partitioned(tensor) else tensor.detach()


def whole_copy(model: nn.Module, shared: Iterable[Tensor] = ()) -> nn.Module:
    """Return a frozen, unsharded copy of `model` that shares the parameters in `shared` with the original.

    Partitioned parameters are gathered to the host one at a time.
    """
    gathered_ones = {id(each): nn.Parameter(whole(each).cpu()) for each in filter(_is_partitioned, model.parameters())}
    return copy.deepcopy(model, memo=gathered_ones | {id(each): each for each in shared}).requires_grad_(False)


def sliced_copy(model: nn.Module) -> nn.Module:
    """Return a frozen copy to be sharded later, in which all sliced or partitioned parameters are sliced."""
    memo = {id(each): slices.sliced(each) for each in filter(slices.is_sliced, model.parameters())}
    for each in filter(_is_partitioned, model.parameters()):
        value = whole(each)
        memo[id(each)] = slices.sliced(value) if value.is_floating_point() else nn.Parameter(value.cpu(), False)
    return copy.deepcopy(model, memo=memo).requires_grad_(False)


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of `tensor`."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else getattr(tensor, "ds_tensor", tensor)).detach()


@torch.no_grad()
def assign(tensor: Tensor, value: Tensor) -> None:
    """Overwrite a tensor that may be sharded with the full `value`, which must be the same on every rank."""
    if isinstance(tensor, DTensor):
        value = distribute_tensor(value, tensor.device_mesh, tensor.placements, src_data_rank=None)
    with gathered([tensor], writes=True):
        tensor.copy_(value)


@torch.no_grad()
def broadcast_weights(model: nn.Module, device: torch.device) -> None:
    """Broadcast rank 0's weights to all ranks. To save host memory, FSDP2 may have loaded them only on rank 0."""
    for tensor in dict.fromkeys(model.state_dict(keep_vars=True).values()):
        if not slices.is_sliced(tensor):
            dist.broadcast(sent := tensor.detach().to(device).contiguous(), src=0)
            tensor.copy_(sent)


def shard_sliced(model: nn.Module, shard: Callable[[], object], on_host: bool = False) -> None:
    """Call `shard` to apply FSDP2 with meta tensors in place of the sliced weights, then load the shards.

    The sliced weights are converted to shards one at a time.
    """
    waiting = {name: each for name, each in model.state_dict(keep_vars=True).items() if slices.is_sliced(each)}
    empty = {each: nn.Parameter(torch.empty_like(each, device="meta"), each.requires_grad) for each in waiting.values()}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter in empty:
                setattr(module, name, empty[parameter])
    shard()
    places, shards = named_tensors(model), {}
    for name, parameter in waiting.items():
        if parameter not in shards:  # shard a tied weight only once
            place = cast(DTensor, places[name])
            value = slices.joined(parameter).to(place.dtype)
            slices.release(parameter)
            own = distribute_tensor(value, place.device_mesh, place.placements, src_data_rank=None).clone()
            shards[parameter] = nn.Parameter(own.cpu() if on_host else own, parameter.requires_grad)
    model.load_state_dict({name: shards[each] for name, each in waiting.items()}, strict=False, assign=True)


def shard_frozen(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Shard an inference-only model with `dtype` as its compute dtype. This uses FSDP2, even under DeepSpeed."""
    precision = MixedPrecisionPolicy(param_dtype=dtype)
    layers = {name for module in model.modules() for name in getattr(module, "_no_split_modules", None) or ()}

    def shard() -> None:
        for module in reversed(list(model.modules())):
            if module is model or type(module).__name__ in layers:
                fully_shard(module, mp_policy=precision)

    shard_sliced(model, shard)


@dataclass
class Bundle:
    """A wrapper for a module's output tensors, which concatenates them into one tensor if `joins` is set.

    ZeRO-3 runs a backward hook for each output that gets a gradient. With several outputs, ranks could differ in which
    outputs get one, and their collectives would no longer match.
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
