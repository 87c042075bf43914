"""Loading the policy and preparing it for training."""

import json
import tempfile
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils import find_adapter_config_file

from umbel.config.base import BaseConfig
from umbel.learning.adapters import (
    load_with_adapter,
    require_stored_base,
    require_supported,
    with_adapter,
)
from umbel.modeling.head import linear_head
from umbel.modeling.probe import UnsupportedModelError
from umbel.modeling.sharding import is_sharded
from umbel.modeling.towers import image_encoder_parameters
from umbel.utils.classifiers import output_head
from umbel.utils.models import (
    base_model,
    compute_4_bit_in,
    disable_dropout,
    empty_causal_lm,
    hub_options_in,
    is_packed,
    keep_4_bit_layout,
    load_causal_lm,
    load_tokenizer,
    settle_kernels,
)
from umbel.utils.slices import cast

_HALF = (torch.bfloat16, torch.float16)


def load_policy(
    model: str | Path | nn.Module, args: BaseConfig, quantization_config: Any = None, is_frozen: bool = False
) -> nn.Module:
    """Load the policy. By default it loads in fp32, or in the compute dtype if its weights stay frozen."""
    if isinstance(model, nn.Module):
        if args.model_init_kwargs or quantization_config is not None:
            raise ValueError(
                "`model_init_kwargs` and `quantization_config` say how to load a model, but this one is already "
                "loaded. Give its name instead, or pass them to `from_pretrained` yourself."
            )
        return model
    quantization = {} if quantization_config is None else {"quantization_config": quantization_config}
    # ZeRO-3 needs no slices, because it partitions the model during loading.
    options, sliced = load_options(args) | quantization, args.uses_fsdp
    dtype, classifies = args.precision if is_frozen else None, args.trains_classifier
    adapted = load_with_adapter(str(model), options, sliced, args.precision, classifies)
    return adapted or load_causal_lm(str(model), options, dtype, sliced=sliced, classifies=classifies)


def empty_policy(name: str, args: BaseConfig) -> nn.Module:
    """Build a model on the meta device, from its config alone. For an adapter, build its base model."""
    hub_options = hub_options_in(given := load_options(args))
    adapter = find_adapter_config_file(name, **hub_options)
    base = json.loads(Path(adapter).read_bytes())["base_model_name_or_path"] if adapter else name
    options = {"trust_remote_code": given["trust_remote_code"]} | ({} if adapter else hub_options)
    model = empty_causal_lm(base, options, args.trains_classifier)
    if adapter:
        model.peft_config = {}  # This makes `policy_tokenizer` look for the adapter's own tokenizer.
    return model


def policy_tokenizer(
    processing_class: Any, model: nn.Module, name: str | None, args: BaseConfig
) -> PreTrainedTokenizerBase:
    """Return the given tokenizer, or else load the adapter's or the model's.

    `name` is the name or folder from which the model was loaded, if any.
    """
    if processing_class is not None:
        return processing_class.tokenizer if isinstance(processing_class, ProcessorMixin) else processing_class
    if name and hasattr(model, "peft_config"):
        with suppress(OSError, ValueError):
            return load_tokenizer(name, "processing_class", **load_options(args))
    return load_tokenizer(model, "processing_class", **load_options(args))


def require_separate_model(model: Any, frozen: Any, argument: str) -> None:
    """Raise if `frozen` is the policy or its base model. PEFT changes a base model in place, so it would train too."""
    if isinstance(frozen, nn.Module) and base_model(frozen) is base_model(model):
        raise ValueError(
            f"`{argument}` is the model being trained, so it would not stay frozen. Pass a copy, or its name."
        )


def prepare_policy(model: nn.Module, args: BaseConfig, peft_config: Any, ref_model: Any, is_stored: bool) -> nn.Module:
    """Add the adapter, if any, and check and configure the model for training."""
    require_separate_model(model, ref_model, "ref_model")
    require_supported(model, peft_config)
    if not is_stored and (peft_config is not None or hasattr(model, "peft_config")):
        require_stored_base(model, peft_config)
    if peft_config is not None:
        model = with_adapter(model, peft_config, args.seed, is_stored, load_options(args).get("revision"))
    _require_savable_config(model)
    if args.freeze_vision_tower:
        _freeze_vision_tower(model)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trainable:
        raise ValueError("The model has no trainable parameter. If it is a saved adapter, load it `is_trainable=True`.")
    if args.fp32_master_weights and any(each.dtype in _HALF for each in trainable):
        _keep_master_weights(model, ref_model, args)
    if args.gradient_checkpointing and not base_model(model).supports_gradient_checkpointing:
        warnings.warn(
            f"{type(base_model(model)).__name__} does not support gradient checkpointing, so it trains without it.",
            stacklevel=2,
        )
        args.gradient_checkpointing = False
        if hasattr(args, "activation_checkpointing"):  # This is the option's name in newer transformers.
            args.activation_checkpointing = False
    if args.disable_dropout:
        disable_dropout(model)
    keep_4_bit_layout(model)
    compute_4_bit_in(model, args.precision)
    settle_kernels(model)
    return model


def _keep_master_weights(model: nn.Module, ref_model: Any, args: BaseConfig) -> None:
    """Cast the trained weights to fp32. In bf16, almost every update at a learning rate of 1e-6 would round to zero."""
    # DeepSpeed keeps its own master weights, and so does FSDP2 under mixed precision.
    if args.deepspeed_plugin or is_sharded(model):
        return
    half = {name: each for name, each in model.named_parameters() if each.dtype in _HALF and each.requires_grad}
    parameters = list(half.values())
    head = output_head(base_model(model)) if args.trains_classifier else nn.Identity()
    in_head = set(head.parameters())
    for layer in (each for each in head.modules() if isinstance(each, nn.Linear)):
        layer.register_forward_pre_hook(_cast_input)
    # A LoRA layer casts its own inputs. Any other fp32 module would fail in a half-precision model outside autocast.
    if not all("lora_" in name or each in in_head for name, each in half.items()):
        # The reference is cast too, so that equal weights still give equal scores.
        parameters = [*model.parameters(), *(ref_model.parameters() if isinstance(ref_model, nn.Module) else ())]
    for parameter in parameters:
        if parameter.dtype in _HALF and not is_packed(parameter):
            cast(parameter, torch.float32)


def _cast_input(layer: nn.Module, args: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
    return (args[0].to(next(layer.parameters()).dtype),)


def _require_savable_config(model: nn.Module) -> None:
    try:
        with tempfile.TemporaryDirectory() as folder:
            base_model(model).config.save_pretrained(folder)
    except (TypeError, ValueError) as error:
        raise ValueError(f"The trained model could not be saved with its config as it is now: {error}") from error


def _freeze_vision_tower(model: nn.Module) -> None:
    if not (parameters := image_encoder_parameters(model)):
        raise ValueError(
            f"`freeze_vision_tower` is set, but {type(base_model(model)).__name__} has no image encoder. Remove it."
        )
    for parameter in parameters:
        parameter.requires_grad_(False)


def require_optimized(model: nn.Module, given: set[nn.Parameter], optimizer: torch.optim.Optimizer | None) -> None:
    """Raise if the user's optimizer lacks a trainable parameter that is not in `given`, such as a new adapter's."""
    held = given | {each for group in (optimizer.param_groups if optimizer else ()) for each in group["params"]}
    lacking = [name for name, each in model.named_parameters() if each.requires_grad and each not in held]
    if optimizer is not None and lacking:
        raise ValueError(
            f"The optimizer lacks {lacking[0]}, which would never train. Give it the parameters of `heads` too, and "
            "in place of `peft_config`, call `get_peft_model` before you make it."
        )


def require_linear_head(model: nn.Module) -> None:
    try:
        linear_head(base_model(model))
    except UnsupportedModelError as reason:
        raise ValueError(
            f"`cast_lm_head_to_fp32` does not support this model, because {reason}. Turn it off."
        ) from reason


def router_coefficient(model: nn.Module, args: BaseConfig) -> float:
    config = base_model(model).config.get_text_config()
    if hasattr(config, "output_router_logits") and getattr(config, "num_experts_per_tok", None):
        declared = getattr(config, "router_aux_loss_coef", None) or 0.0
        return declared if args.router_aux_loss_coef is None else args.router_aux_loss_coef
    if args.router_aux_loss_coef:
        raise ValueError(
            f"`router_aux_loss_coef` is set, but {type(model).__name__} reports no router logits. Remove it."
        )
    return 0.0


def load_options(args: BaseConfig) -> dict[str, Any]:
    return {"trust_remote_code": args.trust_remote_code} | dict(args.model_init_kwargs or {})  # type: ignore[arg-type]
