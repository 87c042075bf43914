"""Getting the trained model and its reference ready."""

import copy
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from umbel.trainers.base_config import BaseConfig
from umbel.utils.models import disable_dropout, load_causal_lm, load_tokenizer, vocabulary_size
from umbel.utils.seeds import seeded

# Half the gap between neighbouring bf16 values, at a typical weight's size of 0.03. Adam steps by the learning rate.
_SMALLEST_BF16_STEP = 6e-5


def load_policy(model: str | Path | nn.Module, args: BaseConfig, quantization_config: Any = None) -> nn.Module:
    if isinstance(model, nn.Module):
        if args.model_init_kwargs or quantization_config is not None:
            raise ValueError(
                "`model_init_kwargs` and `quantization_config` say how to load a model, but this one is already "
                "loaded. Give its name instead, or pass them to `from_pretrained` yourself."
            )
        return model
    quantization = {} if quantization_config is None else {"quantization_config": quantization_config}
    return load_causal_lm(str(model), _load_options(args) | quantization)


def policy_tokenizer(processing_class: Any, model: nn.Module, args: BaseConfig) -> PreTrainedTokenizerBase:
    if processing_class is not None:
        return processing_class.tokenizer if isinstance(processing_class, ProcessorMixin) else processing_class
    options = _load_options(args)
    shared = {key: options[key] for key in ("trust_remote_code", "revision", "token", "cache_dir") if key in options}
    return load_tokenizer(model, "processing_class", **shared)


def prepare_policy(model: nn.Module, args: BaseConfig, peft_config: Any = None) -> nn.Module:
    """Add the adapter, if any, and make sure that the model can learn as it stands."""
    if peft_config is not None:
        model = _add_adapter(model, peft_config, args.seed)
    adapter = getattr(model, "active_peft_config", None)
    if getattr(adapter, "is_prompt_learning", False) or getattr(adapter, "alora_invocation_tokens", None):
        raise NotImplementedError(
            "Adapters that add virtual tokens, or act on part of a sequence, are not supported. Use LoRA or the like."
        )
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise ValueError("The model has no trainable parameter. If it is a saved adapter, load it `is_trainable=True`.")
    if args.learning_rate < _SMALLEST_BF16_STEP and any(parameter.dtype == torch.bfloat16 for parameter in trainable):
        warnings.warn(
            f"The trained weights are bf16, in which most updates at a learning rate of {args.learning_rate:g} will "
            "round away. Load the model with `dtype=torch.float32`; `bf16=True` still computes in bf16.",
            stacklevel=2,
        )
    if args.disable_dropout:
        disable_dropout(model)
    return model


class Reference:
    """The frozen model that the KL term pulls towards: `source`, or a copy of the policy as it stands."""

    def __init__(self, policy: nn.Module, source: str | Path | nn.Module | None, args: BaseConfig) -> None:
        if source is None:
            frozen = {id(parameter): parameter for parameter in policy.parameters() if not parameter.requires_grad}
            source = copy.deepcopy(policy, memo=frozen).requires_grad_(False)  # what cannot change is shared
        self.model = source if isinstance(source, nn.Module) else load_causal_lm(str(source), _load_options(args))
        sizes = [vocabulary_size(model) for model in (policy, self.model)]
        if sizes[1] < sizes[0]:
            raise ValueError(
                f"The reference knows {sizes[1]} tokens and the policy {sizes[0]}. Use a reference with the policy's "
                "tokenizer, and resize its embeddings to match."
            )
        if not getattr(self.model, "hf_device_map", None):
            self.model.to(args.device)

    def require_same_parameters(self, policy: nn.Module) -> None:
        """Check now what `move_towards` will need many steps later."""
        list(self._pairs(policy))

    @torch.no_grad()
    def move_towards(self, policy: nn.Module, share: float) -> None:
        for _, ours, theirs in self._pairs(policy):
            ours.lerp_(theirs.to(ours), share)

    def save(self, policy: nn.Module, path: Path) -> None:
        """Write the parameters that `move_towards` changes."""
        save_file({name: ours.detach().contiguous() for name, ours, _ in self._pairs(policy)}, path)

    def load(self, path: Path) -> None:
        self.model.load_state_dict(load_file(path), strict=False)

    def _pairs(self, policy: nn.Module) -> Iterator[tuple[str, Tensor, Tensor]]:
        ours = dict(self.model.named_parameters())
        for name, parameter in policy.named_parameters():
            if not parameter.requires_grad:
                continue
            if name not in ours or ours[name].shape != parameter.shape:
                raise ValueError(
                    f"`sync_ref_model` mixes the policy into the reference, which has no parameter like {name}. "
                    "Leave `ref_model` out, so that the reference is a copy."
                )
            yield name, ours[name], parameter


def _load_options(args: BaseConfig) -> dict[str, Any]:
    return {"trust_remote_code": args.trust_remote_code} | dict(args.model_init_kwargs or {})  # type: ignore[arg-type]


def _add_adapter(model: nn.Module, peft_config: Any, seed: int) -> nn.Module:
    from peft import PeftModel, get_peft_model  # whoever made a `peft_config` has it installed

    if isinstance(model, PeftModel):
        raise ValueError("The model already has an adapter. Leave `peft_config` out to train it, or merge it first.")
    with seeded(seed, "adapter"):  # Trainer seeds only later, and ranks must start alike
        return get_peft_model(model, peft_config)
