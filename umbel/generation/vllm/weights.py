"""The trained weights in the form that vLLM loads: one tensor at a time, with checkpoint names and merged adapters."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from umbel.generation.vllm.served import ServedCheckpoint
from umbel.modeling.own_heads import is_own_head
from umbel.modeling.replica import Replica
from umbel.modeling.sharding import local, named_tensors
from umbel.modeling.towers import beside_language_model, is_composite
from umbel.utils.distributed import Ranks
from umbel.utils.models import lora_layers

_SHARD_BYTES = 2**30
_PREFIXED_TOWERS = ("CLIPVisionModel", "SiglipVisionModel", "Siglip2VisionModel")
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**18, 2**23  # in elements; an accelerator pays more for each kernel launch


def fingerprint(model: PreTrainedModel, ranks: Ranks = Ranks()) -> str:
    """Return a checksum of the weights, at the cost of reading them once.

    It changes whenever a weight changes, whether through an optimizer step, a resume or a manual edit.
    """
    parts = map(local, named_tensors(model).values())
    sums = torch.stack([_sum_of_bits(part).to(model.device) for part in parts])
    adapters = [(_adapters_in_use(layer), layer.scaling) for layer in lora_layers(model).values()]
    state = repr((ranks.gather(sums.tolist), adapters))
    return "umbel-" + hashlib.blake2b(state.encode(), digest_size=12).hexdigest()


def _sum_of_bits(tensor: Tensor) -> Tensor:
    """Sum a tensor's bit patterns as integers. `sum` first copies its input to int64, so it gets a chunk at a time."""
    in_memory_order = tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True))
    bits = in_memory_order.view(_BITS[tensor.element_size()]).reshape(-1)
    return torch.stack([chunk.sum() for chunk in bits.split(_CPU_CHUNK if bits.is_cpu else _ACCELERATOR_CHUNK)]).sum()


def require_sendable(model: PreTrainedModel) -> None:
    """Raise unless `Weights` can represent the whole model."""
    if getattr(model, "is_quantized", False):
        raise NotImplementedError("Quantized weights cannot be sent to vLLM. Turn `use_vllm` or quantization off.")
    extras = ("use_dora", "lora_bias", "modules_to_save", "trainable_token_indices")
    for adapter in getattr(model, "peft_config", {}).values():
        found = [name for name in extras if getattr(adapter, name, None)]
        if adapter.peft_type != "LORA" or found:
            kind = f"has `{found[0]}`" if found else f"is {adapter.peft_type.value}"
            raise NotImplementedError(
                f"Only plain LoRA can be sent to vLLM, and this adapter {kind}. Turn `use_vllm` off."
            )


def adapter_rank(model: PreTrainedModel) -> int | None:
    """Return the rank of the model's LoRA adapter if vLLM can load it as an adapter, and None otherwise.

    The model must have exactly one adapter, and that adapter must be all that it trains.
    """
    adapters, layers = list(getattr(model, "peft_config", {}).values()), _text_lora_layers(model).values()
    if len(adapters) != 1 or adapters[0].bias != "none" or model.get_output_embeddings() in layers:
        return None
    if not all(isinstance(layer.base_layer, nn.Linear) for layer in layers):
        return None
    return max((rank for layer in layers for rank in layer.r.values()), default=None)


def adapts_tower(model: PreTrainedModel) -> bool:
    return len(_text_lora_layers(model)) < len(lora_layers(model))


@dataclass
class Weights:
    """A read-only view of the model's weights. It allocates the tensors of only one module at a time.

    Attributes:
        replica: The replica that `model` belongs to, if the trained model is sharded. All ranks must then read the
            weights together.
        is_adapter: Whether to yield only the language model's LoRA adapter, in PEFT's format.
        served: The checkpoint that vLLM serves, if the trained model is only its language model.
    """

    model: PreTrainedModel
    dtype: torch.dtype
    replica: Replica | None = None
    is_adapter: bool = False
    served: ServedCheckpoint | None = None
    _staged: list[tuple[str, Tensor]] = field(default_factory=list)

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors. The method has this name so that vLLM's `ModuleSource` accepts this object as a module."""
        tensors: Iterable[tuple[str, Tensor]] = self._staged or self._own()
        if self.served and not self.is_adapter:
            tensors = self.served.completed(tensors)
        return ((name, tensor.to(self.model.device)) for name, tensor in tensors)

    @contextmanager
    def staged(self, keep: bool) -> Iterator[None]:
        """Gather sharded weights into the CPU memory of the rank that passes `keep=True`, so it can read them alone."""
        if self.replica is not None:
            self._staged = [(name, tensor.cpu()) for name, tensor in self._own() if keep]
        try:
            yield
        finally:
            self._staged = []

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        shard: dict[str, Tensor] = {}
        for number, (name, tensor) in enumerate(self.named_parameters()):
            if not self.is_adapter and sum(held.nbytes for held in shard.values()) > _SHARD_BYTES:
                save_file(shard, folder / f"part-{number}.safetensors")
                shard = {}
            shard[name] = tensor.to("cpu", copy=True)
        save_file(shard, folder / ("adapter_model.safetensors" if self.is_adapter else "part-last.safetensors"))
        if self.is_adapter:
            rank = adapter_rank(self.model)
            targets = {name.rpartition(".")[2] for name in _text_lora_layers(self.model)}
            config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": sorted(targets)}
            (folder / "adapter_config.json").write_text(json.dumps(config))

    def _own(self) -> Iterator[tuple[str, Tensor]]:
        return self._adapter() if self.is_adapter else self._merged()

    def _adapter(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the adapter's tensors, with each layer's scale folded into its B matrix."""
        for name, layer in _text_lora_layers(self.model).items():
            for adapter in layer.lora_A:
                scale = layer.scaling[adapter] if adapter in _adapters_in_use(layer) else 0
                for part, factor in (("lora_A", 1), ("lora_B", scale)):
                    with self._filled(f"{name}.{part}"):
                        weight = getattr(layer, part)[adapter].weight.detach() * factor
                    yield f"base_model.model.{name}.{part}.weight", weight.to(self.dtype)

    def _merged(self) -> Iterator[tuple[str, Tensor]]:
        seen: set[Tensor] = set()
        named = self.model.state_dict(keep_vars=True).items()
        state = [(name, tensor) for name, tensor in named if ".lora_" not in name and not is_own_head(name)]
        for owner, pairs in groupby(state, key=lambda pair: _unwrapped(pair[0]).rpartition(".")[0]):
            # Skip a head that is tied to the embedding.
            own = {name: tensor for name, tensor in pairs if tensor not in seen}
            seen.update(own.values())
            with self._filled(owner) if own else nullcontext():
                tensors = {_unwrapped(name): self._merge(name, each) for name, each in own.items()}
            # transformers fuses a checkpoint's experts when it loads them, but vLLM expects separate tensors.
            for name, tensor in revert_weight_conversion(self.model, tensors).items():
                yield _with_tower_prefix(self.model, name), tensor.contiguous()

    @torch.no_grad()
    def _merge(self, name: str, tensor: Tensor) -> Tensor:
        value, (path, _, leaf) = tensor.detach(), name.rpartition(".")
        while path.endswith(".base_layer"):  # fused experts have a wrapper for each of their parameters
            layer = self.model.get_submodule(path := path.removesuffix(".base_layer"))
            if getattr(layer, "parameter_name", "weight") == leaf:
                value = sum(map(layer.get_delta_weight, _adapters_in_use(layer)), start=value)
        # Buffers keep their dtype, because some of them, such as a router's bias, need the precision.
        return value.to(self.dtype) if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() else value

    def _filled(self, module: str) -> AbstractContextManager[None]:
        return nullcontext() if self.replica is None else self.replica.filled(module)


def _text_lora_layers(model: PreTrainedModel) -> dict[str, Any]:
    non_text = set(beside_language_model(model) if is_composite(model) else ())
    return {name: layer for name, layer in lora_layers(model).items() if non_text.isdisjoint(layer.parameters())}


def _with_tower_prefix(model: PreTrainedModel, name: str) -> str:
    """Add the `vision_model.` prefix that vLLM expects in the names of CLIP's and SigLIP's tensors.

    transformers restores this older prefix only for a model that was loaded from a checkpoint that has it.
    """
    if type(getattr(model.base_model, "vision_tower", None)).__name__ not in _PREFIXED_TOWERS:
        return name
    return re.sub(r"\bvision_tower\.(?!vision_model\.)", "vision_tower.vision_model.", name)


def _unwrapped(name: str) -> str:
    return name.replace(".base_layer", "")


def _adapters_in_use(layer: Any) -> list[str]:
    return [] if layer.merged or layer.disable_adapters else [name for name in layer.active_adapters if name in layer.r]
