"""The sizes of real models, as configs. A model built from one on the meta device takes no memory."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

QWEN = {"vocab_size": 151936, "max_position_embeddings": 40960, "head_dim": 128, "num_key_value_heads": 8}
SHAPES = {
    "Qwen3-1.7B": QWEN
    | {"model_type": "qwen3", "hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28}
    | {"num_attention_heads": 16, "tie_word_embeddings": True},
    "Qwen3-8B": QWEN
    | {"model_type": "qwen3", "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36}
    | {"num_attention_heads": 32},
    "Qwen3-32B": QWEN
    | {"model_type": "qwen3", "hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64}
    | {"num_attention_heads": 64},
    "Qwen3-30B-A3B": QWEN
    | {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48}
    | {"num_attention_heads": 32, "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8},
    "Qwen2.5-1.5B": QWEN
    | {"model_type": "qwen2", "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
    | {"num_attention_heads": 12, "num_key_value_heads": 2, "tie_word_embeddings": True},
    # transformers' default configs have real widths, with heads of 256, and of 512 in Gemma 4's global layers.
    "Qwen3.5": {"model_type": "qwen3_5_text"},
    "Gemma 4": {"model_type": "gemma4_text"},
}


def meta_model(name, dtype=torch.float32, lora=False, **overrides):
    """With `lora`, it has the command line's default adapter on all its linear layers."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SHAPES[name] | overrides), dtype=dtype)
        adapter = LoraConfig(r=16, lora_alpha=32, lora_dropout=0.05, target_modules="all-linear")
        return get_peft_model(model, adapter) if lora else model
