"""Loading a saved adapter onto its base model in fp32 on the CPU, with a clear error for any mismatch."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, BitsAndBytesConfig, GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from umbel.learning.adapters import fit_embeddings, is_adapter, names_text_class
from umbel.report.record import find_record
from umbel.saving.adapters import recorded_base
from umbel.utils.models import load_causal_lm, load_tokenizer

_OTHER_BASE = "Name the model that it was trained on with `--base_model_name_or_path`."


@dataclass(frozen=True)
class StoredAdapter:
    """A saved adapter and the location of its base model.

    Attributes:
        options: Keyword arguments for the base model's `from_pretrained`.
        record: The run record that was saved with the adapter, if there is one.
    """

    name: str
    config: Any
    base: str
    base_config: Any
    options: Mapping[str, Any]
    record: dict[str, Any] | None

    @classmethod
    def find(cls, name: str, base: str | None, trust_remote_code: bool) -> "StoredAdapter":
        if not is_adapter(name, {}):
            inside = ", ".join(sorted(str(path.parent) for path in Path(name).glob("*/adapter_config.json")))
            remedy = f"Name one of {inside}." if inside else "Give the `output_dir` of a run with `--use_peft`."
            raise FileNotFoundError(f"{name} is not an adapter, since it has no adapter_config.json. {remedy}")
        try:
            from peft import PeftConfig
        except ModuleNotFoundError as error:
            raise ImportError("Merging needs PEFT. Add Umbel's `peft` extra.") from error
        config = PeftConfig.from_pretrained(name)
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise NotImplementedError(
                f"{name} acts on some tokens only, so it cannot be merged into weights. Load it with PEFT."
            )
        options = {"trust_remote_code": trust_remote_code, "revision": None if base else config.revision}
        record = find_record(name)
        if not (base := base or recorded_base(record)[0] or config.base_model_name_or_path):
            raise ValueError(f"The adapter {name} names no base model. {_OTHER_BASE}")
        if is_adapter(base, {}):
            raise ValueError(f"The base {base} is an adapter too. Merge that first, and name the result as the base.")
        try:
            base_config = AutoConfig.from_pretrained(base, **options)
        except OSError as error:
            raise FileNotFoundError(
                f"The adapter's base {base!r} is not found from {Path.cwd()}. {_OTHER_BASE}"
            ) from error
        return cls(name, config, base, base_config, options, record)

    @property
    def places(self) -> list[str]:
        """The locations to search for the tokenizer. PEFT saves a named adapter in a subfolder of the output."""
        above = Path(self.name).absolute().parent
        is_named = Path(self.name).is_dir() and (above / "training_args.bin").exists()
        return [self.name, *([str(above)] if is_named else []), self.base]

    @property
    def base_dtype(self) -> torch.dtype:
        return self.base_config.dtype or self.base_config.get_text_config().dtype or torch.float32

    @property
    def trained_quantization(self) -> BitsAndBytesConfig | None:
        """The bitsandbytes config with which training quantized the base on loading, or None."""
        stored = (self.record and self.record["model"]["quantization"]) or {}
        if stored.get("quant_method") != "bitsandbytes" or getattr(self.base_config, "quantization_config", None):
            return None
        known = ("load_in_", "bnb_4bit_quant_type", "bnb_4bit_use_double_quant", "llm_int8_skip", "llm_int8_threshold")
        return BitsAndBytesConfig(**{name: value for name, value in stored.items() if name.startswith(known)})

    def tokenizer(self) -> PreTrainedTokenizerBase:
        for place in self.places:
            try:
                return load_tokenizer(place, "", **self.options_for(place))
            except (OSError, ValueError):
                continue
        raise FileNotFoundError(f"Neither {self.name} nor {self.base} has a tokenizer. Save it beside the adapter.")

    def options_for(self, place: str) -> dict[str, Any]:
        return {**self.options, **({} if place == self.base else {"revision": None})}

    def load_base(self, quantization: Any, text_only: bool = False) -> PreTrainedModel:
        """Load the base model, and dequantize any quantized weights."""
        quantized = {"quantization_config": quantization, "device_map": "cpu"}
        is_quantized = quantization or getattr(self.base_config, "quantization_config", None)
        options = {**recorded_base(self.record)[1], **self.options, **(quantized if is_quantized else {})}
        model = load_causal_lm(self.base, options, text_only=text_only, classifies=self.config.task_type == "SEQ_CLS")
        if getattr(model, "is_quantized", False):
            try:
                model.dequantize()
            except NotImplementedError as error:
                raise NotImplementedError(
                    f"The weights of {self.base} are quantized in a way that cannot be undone. Name the unquantized "
                    "model with `--base_model_name_or_path`."
                ) from error
            vars(model).update(is_loaded_in_4bit=False, is_loaded_in_8bit=False)  # PEFT reads these
        if Path(self.name, "generation_config.json").exists():
            model.generation_config = GenerationConfig.from_pretrained(self.name)
        return model

    def load(self, quantization: Any) -> Any:
        """Return the `PeftModel`, in which only the adapter's parameters require gradients."""
        from peft import get_peft_model, load_peft_weights

        weights = load_peft_weights(self.name, device="cpu")
        base = self.load_base(quantization, names_text_class(weights))
        self.config.inference_mode, self.config.base_model_name_or_path = False, base.name_or_path
        try:
            fit_embeddings(base, weights)
            with warnings.catch_warnings(action="ignore"):  # PEFT warns about merging tied weights
                model = get_peft_model(base, self.config)
            loaded = model.load_adapter(self.name, model.active_adapter, is_trainable=True, torch_device="cpu")
        except (RuntimeError, ValueError) as error:
            raise ValueError(self._misfit(" ".join(str(error).split())[:300])) from error
        # PEFT also saves a tied head's trainable tokens, but loads them from the embedding.
        if stray := [*loaded.missing_keys, *(key for key in loaded.unexpected_keys if ".token_adapter." not in key)]:
            raise ValueError(self._misfit(f"only one of them has {stray[0]}"))
        return model.eval()

    def _misfit(self, reason: str) -> str:
        return f"The adapter {self.name} does not fit {self.base}: {reason.rstrip('.')}. {_OTHER_BASE}"
