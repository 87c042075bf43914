"""The reference model, against which the policy's KL divergence or log-ratio is measured."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from umbel.config.base import BaseConfig
from umbel.learning.parallelism import Parallelism
from umbel.learning.policy import load_options
from umbel.modeling.own_heads import is_own_head
from umbel.modeling.sharding import (
    assign,
    named_tensors,
    sliced_copy,
    trained_tensors,
    weights_summary,
    whole,
    whole_copy,
)
from umbel.modeling.vision import Vision
from umbel.utils.language_models import require_language_model
from umbel.utils.models import base_model, load_causal_lm, loading_whole, lora_layers, vocabulary_size, whole_shape
from umbel.utils.seeds import seeded


class Reference:
    """The frozen reference: the model `source`, or else a snapshot of the current policy.

    A snapshot of a policy with an adapter never makes a second copy of the base model. If the weights are sharded,
    every rank must call each method together.

    Attributes:
        is_copy: Whether the reference began as a snapshot of the policy, and not as a separately given model.
    """

    def __init__(
        self,
        policy: nn.Module,
        source: str | Path | nn.Module | None,
        args: BaseConfig,
        parallelism: Parallelism,
        vision: Vision | None = None,
    ) -> None:
        self._policy, self._args, self.is_copy = policy, args, source is None
        has_adapter = self.is_copy and hasattr(policy, "peft_config")
        self._shared = {
            name: each for name, each in policy.named_parameters() if has_adapter and not each.requires_grad
        }
        self._adapter: dict[str, Tensor] = {}
        can_share = not parallelism.shards_weights and not getattr(policy, "is_loaded_in_8bit", False)
        if has_adapter and not can_share:
            # Two models cannot share a sharded base, or 8-bit weights, whose scales move into the first layer that runs
            # them. So the policy itself serves as the reference, with its initial adapter weights swapped in.
            self._model, device = policy, args.device
            self._adapter = {name: whole(each).to(device, copy=True) for name, each in self._trained().items()}
        elif source is None and parallelism.shards_weights:
            self._model = sliced_copy(policy)
        elif source is None:
            self._model = whole_copy(policy, shared=self._shared.values())
        else:
            self._model = parallelism.unsharded(_load(source, policy, args))
        if args.sync_ref_model:
            self.synced_parameters()  # This raises now if the parameters do not match, not at the first sync.
        self.summary, self.exact_summary = self._summary(torch.bfloat16), self._summary(torch.float32)
        if not self._adapter:
            parallelism.place_frozen(self._model)
        self.scorer = parallelism.scorer(self._model, trains=False, vision=vision)

    @property
    def model(self) -> nn.Module | None:
        """The reference model, or None if the policy serves as the reference with its initial adapter weights."""
        return None if self._adapter else self._model

    @property
    def is_in_checkpoints(self) -> bool:
        """Whether checkpoints store the reference's weights.

        They do if it follows the policy, and for an adapter's initial weights, which are small and may be random.
        """
        return bool(self._args.reference_updates) or (self.is_copy and hasattr(self._policy, "peft_config"))

    def require_frozen(self) -> None:
        if thawed := [name for name, each in self._shared.items() if each.requires_grad]:
            raise ValueError(
                f"{thawed[0]} was frozen when the trainer was built, so the reference shares it and would train with "
                "it. Set `requires_grad` before you build the trainer, or pass `ref_model`."
            )

    def require_fp32(self) -> None:
        if any(tensor.dtype.itemsize < 4 for tensor in self.synced_parameters().values()):
            raise NotImplementedError(
                "A moving average of the policy needs fp32 weights, because half precision would round its updates "
                "away. Leave `fp32_master_weights` on and use DDP or FSDP2, or set `teacher_ema_decay` to 0 or 1."
            )

    def replace_by(self, name: str, revision: str | None) -> None:
        """Replace the reference's weights with those of a stored model of the same architecture."""
        with seeded(0), loading_whole():  # Loading may draw random numbers.
            stored = load_causal_lm(name, load_options(self._args) | {"revision": revision, "dtype": "auto"})
        weights = stored.state_dict()
        for key, tensor in named_tensors(self._model).items():
            if key in weights and weights[key].shape == tensor.shape:
                assign(tensor, weights[key].to(tensor.device, tensor.dtype))
        self.summary = self._summary(torch.bfloat16)

    def checksum(self) -> str:
        """Return a hash of everything that determines the scores: the config, any adapter's scale, and every weight."""
        config = base_model(self._model).config.to_dict()
        settings = {key: config[key] for key in sorted(config.keys() - {"_name_or_path", "transformers_version"})}
        scales = [layer.scaling for layer in lora_layers(self._model).values()]
        digest = hashlib.blake2b(repr((settings, scales)).encode())
        for name, tensor in named_tensors(self._model).items():
            digest.update(whole(self._adapter.get(name, tensor)).cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def move_towards_policy(self, share: float) -> None:
        trained = self._trained()
        for name, tensor in self.synced_parameters().items():
            ours = whole(tensor)
            assign(tensor, ours.lerp(whole(trained[name]).to(ours), share))

    def save(self, path: Path, writes: bool) -> None:
        """Save the parameters that the policy trains. Every rank gathers them, and those with `writes` write them."""
        gathering = ((name, whole(tensor)) for name, tensor in self.synced_parameters().items())
        if tensors := {name: tensor.cpu().contiguous() for name, tensor in gathering if writes}:
            save_file(tensors, path)

    def load(self, path: Path, renamed: Mapping[str, str]) -> None:
        stored = {renamed.get(name, name): tensor for name, tensor in load_file(path).items()}
        for name, tensor in self.synced_parameters().items():
            assign(tensor, stored[name].to(tensor.device, tensor.dtype))

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Swap the initial adapter weights into the policy, if needed. Use `scorer` only within this block."""
        trained = self._trained() if self._adapter else {}
        held = {name: whole(tensor).clone() for name, tensor in trained.items()}
        for name, tensor in trained.items():
            assign(tensor, self._adapter[name])
        try:
            yield
        finally:
            for name, tensor in trained.items():
                assign(tensor, held[name])

    def _summary(self, dtype: torch.dtype) -> str:
        return weights_summary(self._adapter.values() or self._model.parameters(), dtype)

    def _trained(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in trained_tensors(self._policy).items() if not is_own_head(name)}

    def synced_parameters(self) -> dict[str, Tensor]:
        ours, trained = self._adapter or named_tensors(self._model), self._trained()
        for name, tensor in trained.items():
            if name not in ours or ours[name].shape != whole_shape(tensor):
                raise ValueError(
                    f"`sync_ref_model` mixes the policy into the reference, which has no parameter like {name}. "
                    "Leave `ref_model` out, so that the reference is a copy."
                )
        return {name: ours[name] for name in trained}


def _load(source: str | Path | nn.Module, policy: nn.Module, args: BaseConfig) -> nn.Module:
    """Load the reference. Its dtype defaults to that of the policy's base, so equal weights give equal scores."""
    dtype = base_model(policy).get_input_embeddings().weight.dtype
    load = partial(load_causal_lm, options=load_options(args), dtype=dtype, sliced=args.shards_weights)
    with loading_whole():
        model = source if isinstance(source, nn.Module) else load(str(source))
    require_language_model(model, "ref_model")
    if vocabulary_size(model) < vocabulary_size(policy):
        raise ValueError(
            f"The reference knows {vocabulary_size(model)} tokens and the policy {vocabulary_size(policy)}. Use a "
            "reference with the policy's tokenizer, and resize its embeddings to match."
        )
    return model
