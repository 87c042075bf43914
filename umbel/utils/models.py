"""Loading models, and temporarily changing their modes and methods."""

import copy
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    FineGrainedFP8Config,
    Mxfp4Config,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.integrations import deepspeed
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
)

from umbel.utils.classifiers import NO_CLASSIFIER, require_one_label
from umbel.utils.language_models import require_language_checkpoint
from umbel.utils.slices import cast, loading_sliced

logger = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)

_OWN_FORWARD = "umbel_own_forward"
_NONE_IS_DEFAULT = ("quantization_config", "dtype", "torch_dtype")


def load_causal_lm(
    name: str,
    options: Mapping[str, Any],
    dtype: torch.dtype | None = None,
    text_only: bool = False,
    sliced: bool = False,
    classifies: bool = False,
) -> PreTrainedModel:
    """Load a causal language model, in fp32 by default because small updates vanish in half-precision weights.

    Kernels from the Hub are off unless they are requested, because they need a network and differ between train and
    eval mode.

    Args:
        text_only: Omit the vision tower, if transformers has a class for the language model alone.
        sliced: Keep only this rank's slice of the layers' weights, unless they are quantized or have a `device_map`.
        classifies: Load a sequence classifier with one label instead. Its head is random unless it is stored.
    """
    stored = _stored_config(name, options)
    defaults: dict[str, Any] = {"num_labels": 1} if classifies else {}
    if not classifies:
        require_language_checkpoint(name, stored)
    elif holds_classifier(name, options):
        require_one_label(len(stored.get("id2label") or range(2)), repr(name))
    if stored.get("attn_logit_softcapping"):  # SDPA leaves the soft cap out in some versions of transformers
        defaults["attn_implementation"] = "eager"
    if not sets_dtype(options):
        defaults["dtype"] = dtype or torch.float32
    if not {"use_kernels", "kernel_config"} & options.keys():
        defaults["use_kernels"] = False
    quantization = stored.get("quantization_config") or {}
    given = {key: value for key, value in options.items() if value is not None or key not in _NONE_IS_DEFAULT}
    # The kernels of these formats have no backward pass.
    if dequantizes := (method := quantization.get("quant_method")) in ("mxfp4", "fp8"):
        defaults["quantization_config"] = (Mxfp4Config if method == "mxfp4" else FineGrainedFP8Config)(dequantize=True)
    is_plain = (
        (dequantizes or not quantization) and not given.get("quantization_config") and not given.get("device_map")
    )
    trusts = bool(options.get("trust_remote_code"))
    loader = _classifier_loader(stored) if classifies else _declared_loader(stored, trusts, text_only)
    with loading_sliced() if sliced and is_plain else nullcontext():
        model = loader.from_pretrained(name, **defaults | given)
    if dequantizes and not getattr(model, "is_quantized", False):
        _finish_dequantizing(model)
    keep_4_bit_layout(model)
    return model


def _classifier_loader(stored: Mapping[str, Any]) -> Any:
    is_remote = AutoModelForSequenceClassification.__name__ in (stored.get("auto_map") or ())
    if (
        (kind := stored.get("model_type"))
        and kind not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
        and not is_remote
    ):
        raise ValueError(NO_CLASSIFIER.format(f"the model type {kind!r}"))
    return AutoModelForSequenceClassification


def holds_classifier(name: str, options: Mapping[str, Any]) -> bool:
    return any("SequenceClassification" in each for each in _stored_config(name, options).get("architectures") or ())


def empty_causal_lm(name: str, options: Mapping[str, Any], classifies: bool = False) -> PreTrainedModel:
    """Build the model that `load_causal_lm` would return on the meta device, without reading its weights."""
    trusts = bool(options.get("trust_remote_code"))
    loader: Any = _declared_loader(_stored_config(name, options), trusts, False)
    config = AutoConfig.from_pretrained(name, **options)
    if classifies:
        loader, config.num_labels = _classifier_loader(_stored_config(name, options)), 1
    with torch.device("meta"):
        return loader.from_config(config, trust_remote_code=trusts)


def sets_dtype(options: Mapping[str, Any]) -> bool:
    """Return whether these `from_pretrained` keyword arguments set the dtype of the weights."""
    return any(options.get(name) is not None for name in ("dtype", "torch_dtype"))


def _finish_dequantizing(model: PreTrainedModel) -> None:
    """Fix up a dequantized model.

    Older transformers versions leave the experts in bf16, and would save them under names that they cannot load.
    """
    vars(model).pop("_weight_conversions", None)
    for parameter in filter(torch.is_floating_point, model.parameters()) if model.dtype == torch.float32 else ():
        cast(parameter, torch.float32)


def _stored_config(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's config as a plain dict, without running any of the checkpoint's code."""
    if isinstance(config := options.get("config"), PreTrainedConfig):
        return config.to_dict()
    places = ("revision", "subfolder", "token", "cache_dir", "local_files_only", "proxies", "gguf_file")
    try:
        return PreTrainedConfig.get_config_dict(name, **{key: options[key] for key in places if key in options})[0]
    except (OSError, ValueError):
        return {}  # loading the model will report the error


def _declared_loader(stored: Mapping[str, Any], runs_own_code: bool, text_only: bool) -> Any:
    """Choose the auto class.

    `AutoModelForCausalLM` rejects some vision-language models, and drops the vision tower of others.
    """
    own_code, kind = stored.get("auto_map") or {}, stored.get("model_type", "")
    with_images = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind)
    if own_code and (runs_own_code or not with_images):
        if "AutoModelForCausalLM" in own_code:
            return AutoModelForCausalLM
        if "AutoModelForImageTextToText" in own_code:
            return AutoModelForImageTextToText
    has_text_class = kind in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if stored.get("is_encoder_decoder") and not has_text_class:
        raise ValueError(f"A model of type {kind!r} has an encoder and a decoder. Choose a causal language model.")
    if not with_images or stored.get("is_encoder_decoder"):
        return AutoModelForCausalLM
    is_declared = with_images in (stored.get("architectures") or ()) and not text_only
    return AutoModelForCausalLM if has_text_class and not is_declared else AutoModelForImageTextToText


def keep_4_bit_layout(model: nn.Module) -> None:
    """Keep bitsandbytes from repacking 4-bit weights, and raise if it already has.

    On a CPU with bf16 support, it repacks them on the first inference pass, for a kernel that has no gradient.
    """
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
        if getattr(getattr(getattr(module, "weight", None), "quant_state", None), "packing_format_for_cpu", False):
            raise ValueError(
                "This 4-bit model has run on the CPU in eval mode, where bitsandbytes repacks its weights so that no "
                "gradient passes through them. Load it again, or give its name and `quantization_config`."
            )


def compute_4_bit_in(model: nn.Module, dtype: torch.dtype | None) -> None:
    """Set the compute dtype of bitsandbytes' 4-bit layers. They default to fp32, and autocast does not affect them."""
    for module in model.modules() if dtype else ():
        if hasattr(module, "compute_type_is_set") and module.compute_dtype in (None, torch.float32):
            vars(module).update(compute_dtype=dtype, compute_type_is_set=True)


def settle_kernels(model: nn.Module) -> None:
    """Load any Hub kernels before the start-up checks run. transformers would load them when training starts."""
    if not getattr(base := base_model(model), "use_kernels", False):
        return
    with inference(model):  # this restores each module's mode afterwards
        try:
            base.train()
        except Exception as error:
            logger.warning("Training without kernels from the Hub, because they cannot be loaded: %s", error)
            base.use_kernels = False


@contextmanager
def loading_whole() -> Iterator[None]:
    """Turn off ZeRO-3 partitioning while loading.

    Otherwise, transformers partitions even the models that DeepSpeed never runs.
    """
    config = deepspeed._hf_deepspeed_config_weak_ref
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = config


def hub_options_in(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a model's loading options that locate its files."""
    return {key: options[key] for key in ("revision", "subfolder", "token", "cache_dir") if key in options}


def load_tokenizer(model: nn.Module | str, argument: str, **options: Any) -> PreTrainedTokenizerBase:
    """Load the tokenizer that is stored with `model`. Errors suggest passing a tokenizer as `argument` instead.

    `options` are the model's loading options, of which only those that locate its files are used.
    """
    if not (name := model if isinstance(model, str) else base_model(model).name_or_path):
        raise ValueError(
            f"This {type(model).__name__} was built in memory, so it has no tokenizer to load. Pass `{argument}`."
        )
    trusts = options.get("trust_remote_code")
    tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=trusts, **hub_options_in(options))
    # If there are no tokenizer files, transformers returns a tokenizer that has only special tokens.
    if tokenizer.get_vocab().keys() <= set(tokenizer.all_special_tokens):
        raise ValueError(f"{name!r} has no tokenizer stored with it. Pass `{argument}`.")
    return tokenizer


def base_model(model: Any) -> PreTrainedModel:
    """Return the transformers model inside a PEFT wrapper.

    Adapters are injected into its layers, so they still apply.
    """
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def stored_revision(model: PreTrainedModel) -> str | None:
    """Return the commit that a model was loaded from, if it came from the Hub."""
    return getattr(model.config, "_commit_hash", None)


def stop_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    """Return every EOS token id of the tokenizer and of the model's generation config."""
    sources = (tokenizer, getattr(model, "generation_config", None))
    return tuple(dict.fromkeys(token for source in sources for token in as_ids(getattr(source, "eos_token_id", None))))


def as_ids(value: int | Sequence[int] | None) -> tuple[int, ...]:
    return () if value is None else (value,) if isinstance(value, int) else tuple(value)


def vocabulary_size(model: nn.Module) -> int:
    """Return the number of input embeddings. It is read from the weight, which an adapter's wrapper also exposes."""
    return whole_shape(base_model(model).get_input_embeddings().weight)[0]


def whole_shape(parameter: Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)  # ZeRO-3 leaves an empty tensor in its place


def is_packed(parameter: Tensor) -> bool:
    """Return whether a parameter holds bitsandbytes' 4-bit codes.

    Their dtype may be a floating-point one, but a cast would destroy them.
    """
    return getattr(parameter, "quant_state", None) is not None


def copy_onto(model: M, device: torch.device, parameters: Mapping[int, Tensor]) -> M:
    """Copy a model to `device`, replacing each parameter whose `id` is a key of `parameters` with that value.

    This avoids `Module.to`, which might give each view its own memory.
    """
    buffers = {id(each): each.to(device, copy=True) for each in model.buffers()}
    made = copy.deepcopy(model, memo=buffers | dict(parameters))
    for module in made.modules():
        if any(map(is_packed, module.parameters(recurse=False))):
            module.to(device)  # this moves the quantization scales too
    return made


def lora_layers(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}


def dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Return each module and attribute name that holds a nonzero dropout rate, including rates for `F.dropout`."""
    return [
        (module, name)
        for module in model.modules()
        for name, value in vars(module).items()
        if (name == "p" if isinstance(module, nn.Dropout) else "dropout" in name) and isinstance(value, float) and value
    ]


def disable_dropout(model: nn.Module) -> None:
    for module, name in dropout_rates(model):
        setattr(module, name, 0.0)


def _picks_its_kernel_by_mode(module: nn.Module) -> bool:
    """Return whether the module is a bitsandbytes 8-bit layer, which must stay in training mode.

    On a CPU, that layer rounds its inputs only in eval mode, so its scores would not match those of training.
    """
    return hasattr(vars(module).get("state"), "is_training")


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Disable gradients and dropout during the block, and restore each module's mode afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    for module, _ in modes:
        # `eval` would also make transformers swap in its kernels, overwriting our replaced forwards.
        module.training = _picks_its_kernel_by_mode(module)
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def overridden_forwards(modules: Iterable[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    """Temporarily change each module's class to a subclass with this `forward`, unless it is already overridden.

    Use this for modules inside a compiled layer. Before torch 2.14, Dynamo guards on the identity of a `forward` that
    is set on an instance, and so would recompile each layer in each pass.
    """
    ours = {module: type(module) for module in modules if not hasattr(module, _OWN_FORWARD)}
    try:
        for module, kind in ours.items():
            module.__class__ = _overriding(kind, forward)  # type: ignore[arg-type]
        yield
    finally:
        for module, kind in ours.items():
            module.__class__ = kind


def own_forward(module: nn.Module) -> Any:
    """Return the `forward` of the module's original class, even under `overridden_forwards`."""
    return getattr(type(module), _OWN_FORWARD, type(module).forward)


@cache
def _overriding(kind: type[nn.Module], forward: Callable[..., Any]) -> type:
    return type(kind.__name__, (kind,), {"forward": forward, _OWN_FORWARD: kind.forward, "__module__": kind.__module__})


def replaced_forwards(modules: Iterable[M], make: Callable[[M], Callable[..., Any]]) -> AbstractContextManager[None]:
    """Temporarily set each module's `forward` to `make(module)`, unless it has already been replaced."""
    return replaced_attributes(modules, "forward", make)


@contextmanager
def replaced_attributes(modules: Iterable[M], name: str, make: Callable[[M], Any]) -> Iterator[None]:
    """Temporarily set the attribute `name` to `make(module)` on each module that has no such instance attribute."""
    ours = [module for module in modules if name not in vars(module)]
    try:
        for module in ours:
            vars(module)[name] = make(module)
        yield
    finally:
        for module in ours:
            vars(module).pop(name, None)
