"""The script options that select the model and configure its LoRA adapter and quantization."""

import importlib.util
from dataclasses import dataclass
from typing import Any, Literal

from transformers import BitsAndBytesConfig

from umbel.config.options import COUNT, FRACTION, POSITIVE, Rule, check_options, option

_DTYPES = ("auto", "bfloat16", "float16", "float32")
_DTYPE = Rule(lambda dtype: dtype in _DTYPES, f"one of {', '.join(map(repr, _DTYPES))}")
_PEFT = Rule(lambda config: config.use_peft, "`use_peft=True`")
_FOUR_BITS = Rule(lambda config: config.load_in_4bit, "`load_in_4bit=True`")


@dataclass
class ModelConfig:
    """The model options of a script, with the same names as in TRL. Only the default of `dtype` differs."""

    model_name_or_path: str | None = option(None, "The name or folder of the model to train.")
    model_revision: str | None = option(None, "The model's branch, tag or commit on the Hub.")
    dtype: str | None = option(
        None,
        f"The dtype of the weights: {_DTYPE.words}. By default, fp32 if they are trained, or else the compute dtype.",
        _DTYPE,
    )
    attn_implementation: str | None = option(None, "The attention implementation, such as 'sdpa' or 'eager'.")

    use_peft: bool = option(False, "Train a LoRA adapter, and leave the weights frozen.")
    lora_r: int = option(16, "The adapter's rank.", COUNT, _PEFT)
    lora_alpha: int = option(32, "The adapter's output is scaled by `lora_alpha / lora_r`.", POSITIVE, _PEFT)
    lora_dropout: float = option(0.05, "The dropout probability on the adapter's input.", FRACTION, _PEFT)
    lora_target_modules: list[str] | None = option(
        None, "The modules to adapt, as names, a regular expression or 'all-linear'.", needs=_PEFT
    )
    lora_target_parameters: list[str] | None = option(
        None, "Parameters to adapt directly, such as the expert weights of an MoE model.", needs=_PEFT
    )
    lora_modules_to_save: list[str] | None = option(
        None, "Modules to train in full along with the adapter.", needs=_PEFT
    )
    lora_task_type: str = option("CAUSAL_LM", "The PEFT task type. A reward model always gets 'SEQ_CLS'.", needs=_PEFT)
    use_rslora: bool = option(
        False, "Use rank-stabilized LoRA, which scales by `lora_alpha / sqrt(lora_r)`.", needs=_PEFT
    )
    use_dora: bool = option(
        False, "Use DoRA, which learns each weight's magnitude and direction separately.", needs=_PEFT
    )

    load_in_8bit: bool = option(False, "Quantize the frozen weights to 8 bits, with bitsandbytes.")
    load_in_4bit: bool = option(False, "Quantize the frozen weights to 4 bits, with bitsandbytes.")
    bnb_4bit_quant_type: Literal["fp4", "nf4"] = option("nf4", "The 4-bit format.", needs=_FOUR_BITS)
    use_bnb_nested_quant: bool = option(False, "Also quantize the quantization constants.", needs=_FOUR_BITS)
    bnb_4bit_quant_storage: str | None = option(None, "The dtype that 4-bit values are packed in.", needs=_FOUR_BITS)

    def __post_init__(self) -> None:
        check_options(self)
        if self.load_in_8bit and self.load_in_4bit:
            raise ValueError("`load_in_8bit` and `load_in_4bit` are both set. Choose one.")
        match self.lora_target_modules:
            case [pattern] if not pattern.isidentifier():  # PEFT takes a pattern, or "all-linear", only as a string
                self.lora_target_modules = pattern  # type: ignore[assignment]


def get_peft_config(model_args: ModelConfig) -> Any:
    """Return the `peft.LoraConfig` that `model_args` describes, or None without `use_peft`."""
    if not model_args.use_peft:
        return None
    if importlib.util.find_spec("peft") is None:
        raise ImportError(
            """`use_peft` needs PEFT. Add the `peft` extra: in Umbel's folder, run `pip install ".[peft]"`."""
        )
    from peft import LoraConfig

    return LoraConfig(
        task_type=model_args.lora_task_type,
        r=model_args.lora_r,
        lora_alpha=model_args.lora_alpha,
        lora_dropout=model_args.lora_dropout,
        target_modules=model_args.lora_target_modules,
        target_parameters=model_args.lora_target_parameters,
        modules_to_save=model_args.lora_modules_to_save,
        use_rslora=model_args.use_rslora,
        use_dora=model_args.use_dora,
    )


def get_quantization_config(model_args: ModelConfig) -> BitsAndBytesConfig | None:
    """Return the `BitsAndBytesConfig` that `model_args` describes, or None without quantization."""
    if model_args.load_in_4bit:
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_compute_dtype=None if model_args.dtype == "auto" else model_args.dtype,
            bnb_4bit_quant_type=model_args.bnb_4bit_quant_type,
            bnb_4bit_use_double_quant=model_args.use_bnb_nested_quant,
            bnb_4bit_quant_storage=model_args.bnb_4bit_quant_storage,
        )
    return BitsAndBytesConfig(load_in_8bit=True) if model_args.load_in_8bit else None


def init_kwargs(config: Any, model_args: ModelConfig) -> dict[str, Any] | None:
    """Return the config's `model_init_kwargs`, overridden by the loading options that `model_args` sets."""
    options = {"revision": model_args.model_revision, "attn_implementation": model_args.attn_implementation}
    given = {name: value for name, value in (options | {"dtype": model_args.dtype}).items() if value is not None}
    return (config.model_init_kwargs or {}) | given or None
