"""Loading models, and switching their modes without leaving a trace."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.integrations import deepspeed

logger = logging.getLogger(__name__)

M = TypeVar("M", bound=nn.Module)


def load_causal_lm(name: str, options: Mapping[str, Any], dtype: torch.dtype | None = None) -> PreTrainedModel:
    """Load in fp32 unless told otherwise: small updates vanish in half-precision weights.

    Kernels from the hub are off unless they are asked for, since they need a network and differ between modes.
    """
    precision = {} if {"dtype", "torch_dtype"} & options.keys() else {"dtype": dtype or torch.float32}
    kernels = {} if {"use_kernels", "kernel_config"} & options.keys() else {"use_kernels": False}
    model = AutoModelForCausalLM.from_pretrained(name, **precision, **kernels, **options)
    keep_4_bit_layout(model)
    return model


def keep_4_bit_layout(model: nn.Module) -> None:
    """On a CPU with bf16, bitsandbytes repacks 4-bit weights when they first infer, for a kernel with no gradient."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
        if getattr(getattr(getattr(module, "weight", None), "quant_state", None), "packing_format_for_cpu", False):
            raise ValueError(
                "This 4-bit model has run on the CPU in eval mode, where bitsandbytes repacks its weights so that no "
                "gradient passes through them. Load it again, or give its name and `quantization_config`."
            )


def settle_kernels(model: nn.Module) -> None:
    """transformers fetches kernels from the hub when a model first trains. Do that before anything is proven."""
    if not getattr(base := base_model(model), "use_kernels", False):
        return
    with inference(model):  # which gives each module its mode back
        try:
            base.train()
        except Exception as error:
            logger.warning("Training without kernels from the hub, because they cannot be loaded: %s", error)
            base.use_kernels = False


@contextmanager
def loading_whole() -> Iterator[None]:
    """Under ZeRO-3, transformers partitions every model as it loads, also those that the engine will never run."""
    config = deepspeed._hf_deepspeed_config_weak_ref
    deepspeed.unset_hf_deepspeed_config()
    try:
        yield
    finally:
        deepspeed._hf_deepspeed_config_weak_ref = config


def load_tokenizer(model: nn.Module | str, argument: str, **options: Any) -> PreTrainedTokenizerBase:
    """The tokenizer stored beside `model`. `argument` is how the caller could pass one instead.

    Of the `options` that loaded the model, those apply that say where it is stored.
    """
    if not (name := model if isinstance(model, str) else base_model(model).name_or_path):
        raise ValueError(
            f"This {type(model).__name__} was built in memory, so it has no tokenizer to load. Pass `{argument}`."
        )
    places = ("trust_remote_code", "revision", "subfolder", "token", "cache_dir")
    tokenizer = AutoTokenizer.from_pretrained(name, **{key: options[key] for key in places if key in options})
    if tokenizer.get_vocab().keys() <= set(tokenizer.all_special_tokens):  # what transformers makes of no files
        raise ValueError(f"{name!r} has no tokenizer stored with it. Pass `{argument}`.")
    return tokenizer


def base_model(model: Any) -> PreTrainedModel:
    """The transformers model inside a PEFT wrapper. Adapters sit in its layers, so they still apply."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def stop_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> tuple[int, ...]:
    """Every token that either the model or the tokenizer takes for the end of a completion."""
    sources = (tokenizer, getattr(model, "generation_config", None))
    return tuple(dict.fromkeys(token for source in sources for token in as_ids(getattr(source, "eos_token_id", None))))


def as_ids(value: int | Sequence[int] | None) -> tuple[int, ...]:
    return () if value is None else (value,) if isinstance(value, int) else tuple(value)


def vocabulary_size(model: nn.Module) -> int:
    """Read off the weight, since an adapter's wrapper has that but not an embedding's other attributes."""
    return whole_shape(base_model(model).get_input_embeddings().weight)[0]


def whole_shape(parameter: Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)  # ZeRO-3 leaves an empty tensor in its place


def is_packed(parameter: Tensor) -> bool:
    """Whether it holds bitsandbytes' 4-bit codes. Their dtype may be a floating one, but a cast would destroy them."""
    return getattr(parameter, "quant_state", None) is not None


def lora_layers(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "lora_A")}


def dropout_rates(model: nn.Module) -> list[tuple[nn.Module, str]]:
    """Each module and attribute that holds a dropout rate above 0, also those handed to the functional form."""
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
    """On a CPU, bitsandbytes' 8-bit layer rounds its inputs in eval mode only, so scores would not match training's."""
    return hasattr(vars(module).get("state"), "is_training")


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """No gradient and no dropout. Each module gets its own mode back afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    for module, _ in modes:
        # `eval` would also have transformers swap its kernels in, over our replaced forwards.
        module.training = _picks_its_kernel_by_mode(module)
    try:
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


@contextmanager
def replaced_forwards(modules: Iterable[M], make: Callable[[M], Callable[..., Any]]) -> Iterator[None]:
    """Meanwhile each module runs what `make` returns for it, unless someone else has replaced its `forward` already."""
    ours = [module for module in modules if "forward" not in vars(module)]
    try:
        for module in ours:
            vars(module)["forward"] = make(module)
        yield
    finally:
        for module in ours:
            vars(module).pop("forward", None)
