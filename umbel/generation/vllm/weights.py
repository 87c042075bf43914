"""The trained weights as an engine wants them: named as in a checkpoint, adapters merged, one tensor at a time."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

_SHARD_BYTES = 2**30
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(model: PreTrainedModel) -> str:
    """Changes whenever a weight does, be it by a step, a resume or a user's hand. It costs one read of the weights."""
    sums = [weight.view(_BITS[weight.element_size()]).sum().to(model.device) for weight in model.state_dict().values()]
    adapters = [(_adapters_in_use(layer), layer.scaling) for layer in model.modules() if hasattr(layer, "lora_A")]
    return "umbel-" + hashlib.blake2b(repr((torch.stack(sums).tolist(), adapters)).encode(), digest_size=12).hexdigest()


def require_sendable(model: PreTrainedModel) -> None:
    """Raise unless `Weights` can describe the model in full."""
    if getattr(model, "is_quantized", False):
        raise NotImplementedError("Quantised weights cannot be sent to vLLM. Turn `use_vllm` or quantisation off.")
    extras = ("use_dora", "lora_bias", "modules_to_save", "target_parameters", "trainable_token_indices")
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or any(getattr(adapter, name, None) for name in extras):
            raise NotImplementedError(
                f"Only plain LoRA can be sent to vLLM, without {', '.join(extras)}. Turn `use_vllm` off for others."
            )


@dataclass(frozen=True)
class Weights:
    """The model is only read. Beyond it, no more than one module's tensors exist at a time."""

    model: PreTrainedModel
    dtype: torch.dtype

    def named_parameters(self) -> Iterator[tuple[str, Tensor]]:
        """By this name, so that vLLM's `ModuleSource` takes us for a module."""
        for _, tensors in groupby(self._merged(), key=lambda pair: pair[0].rpartition(".")[0]):
            # transformers fuses a checkpoint's experts as it loads them, and vLLM expects them apart.
            for name, tensor in revert_weight_conversion(self.model, dict(tensors)).items():
                yield name, tensor.contiguous()

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        shard: dict[str, Tensor] = {}
        for number, (name, tensor) in enumerate(self.named_parameters()):
            if sum(held.nbytes for held in shard.values()) > _SHARD_BYTES:
                save_file(shard, folder / f"part-{number}.safetensors")
                shard = {}
            shard[name] = tensor.to("cpu", copy=True)
        save_file(shard, folder / "part-last.safetensors")

    def _merged(self) -> Iterator[tuple[str, Tensor]]:
        seen: set[int] = set()
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if ".lora_" in name or id(tensor) in seen:  # a tied head is the embedding again
                continue
            seen.add(id(tensor))
            value = tensor.detach()
            if name.endswith(".base_layer.weight"):
                value = value + _lora_delta(self.model.get_submodule(name.removesuffix(".base_layer.weight")))
            # Buffers keep their precision: some, such as a router's bias, need it.
            is_weight = isinstance(tensor, torch.nn.Parameter) and tensor.is_floating_point()
            yield name.replace(".base_layer.", "."), value.to(self.dtype) if is_weight else value


def _adapters_in_use(layer: Any) -> list[str]:
    return [] if layer.merged or layer.disable_adapters else [name for name in layer.active_adapters if name in layer.r]


@torch.no_grad()
def _lora_delta(layer: Any) -> Tensor | float:
    return sum(map(layer.get_delta_weight, _adapters_in_use(layer)), start=0.0)
