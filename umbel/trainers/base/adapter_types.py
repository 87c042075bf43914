"""The kinds of PEFT adapter that Umbel trains. Each is tested through saving, loading, resuming and merging."""

from typing import Any


def refusal_of(config: Any, is_quantized: bool) -> str | None:
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        return "it adds virtual tokens, or acts on part of a sequence"
    return None


def rewrites_base_on_loading(config: Any) -> bool:
    """Whether PEFT changes the base's weights for this adapter, and repeats exactly that change when it loads it."""
    return getattr(config, "init_lora_weights", None) in ("pissa", "olora", "loftq")
