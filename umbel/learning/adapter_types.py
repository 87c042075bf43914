"""The kinds of PEFT adapter that Umbel trains. Each is tested through saving, loading, resuming and merging."""

from typing import Any

from umbel.saving.adapters import subtracts_from_base

_SUPPORTED = {
    *("LORA", "BEFT", "BOFT", "C3A", "DEFT", "DELORA", "FOURIERFT", "GLORA", "GRALORA", "HIRA", "HRA", "IA3"),
    *("LN_TUNING", "LOHA", "LOKR", "MISS", "OFT", "PACA", "PEANUT", "PSOFT", "PVERA", "RANDLORA", "ROAD", "SHIRA"),
    *("SUPERTUNING", "TINYLORA", "TRAINABLE_TOKENS", "UNILORA", "VBLORA", "VERA", "WAVEFT", "OSF"),
}
_ON_QUANTIZED_BASE = {
    *("LORA", "BEFT", "BOFT", "FOURIERFT", "HIRA", "IA3", "LN_TUNING", "MISS", "OFT", "PACA", "PVERA", "RANDLORA"),
    *("ROAD", "SHIRA", "TRAINABLE_TOKENS", "VBLORA", "VERA", "WAVEFT"),
}
_READ_THE_BASE = ("loftq", "mica", "orthogonal")  # These initializations cannot read quantized weights.
_OWN_LOSS = "it adds a penalty of its own to the loss, which Umbel's losses would leave out"
_REASONS = {
    "ADALORA": "AdaLoRA needs an orthogonality penalty and a rank allocation at each step, which would be left out",
    "LILY": "it mixes a batch's tokens, so a token's score would depend on later ones",
}
_LORA_VARIANTS = {
    "alora_invocation_tokens": "it acts on only a part of each sequence",
    "arrow_config": "it routes each token to other weights, so it cannot be merged",
    "kasa_config": _OWN_LOSS,
    "monteclora_config": _OWN_LOSS,
}


def refusal_of(config: Any, is_quantized: bool) -> str | None:
    """Return the reason why an adapter cannot be trained, or None if it can."""
    kind = getattr(config.peft_type, "name", config.peft_type)
    if config.is_prompt_learning:
        return "it adds virtual tokens"
    if kind not in _SUPPORTED:
        return _REASONS.get(kind, f"{kind} adapters are not known to survive saving and merging")
    if kind == "TINYLORA" and config.init_weights is False:
        return "`init_weights=False` leaves its weights uninitialized"
    reads_base = subtracts_from_base(config) or getattr(config, "init_lora_weights", None) in _READ_THE_BASE
    if is_quantized and (kind not in _ON_QUANTIZED_BASE or reads_base):
        return "on a quantized base, it would not load or merge as it was trained"
    return next((reason for name, reason in _LORA_VARIANTS.items() if getattr(config, name, None)), None)


def unmergeable_bias(model: Any) -> str | None:
    """Return the name of a layer that has no bias, but to which the adapter adds one."""
    for name, layer in model.named_modules():
        adds_bias = any(getattr(layer, "lora_bias", {}).values()) or hasattr(layer, "beft_bias")
        if adds_bias and getattr(layer.get_base_layer(), "bias", None) is None:
            return str(name)
    return None


def rewrites_base_on_loading(config: Any) -> bool:
    """Return whether PEFT changes the base weights for this adapter, and repeats exactly that change on loading it."""
    return getattr(config, "init_lora_weights", None) in ("pissa", "olora", "loftq")
