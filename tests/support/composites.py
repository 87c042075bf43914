"""Tiny checkpoints of models with a vision tower, saved as their makers save them."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.models import ATTENTION, BOS, EOS, PAD, VOCABULARY, tiny_tokenizer

TEXT = ATTENTION | {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "initializer_range": 0.2}
TEXT |= {"intermediate_size": 16, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = {"image_size": 8, "patch_size": 4}
QWEN_TOWER = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
QWEN_TOWER |= {"num_position_embeddings": 4, "patch_size": 2}
THREE_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
DELTA_NET = {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 2, "layer_types": ["linear_attention", "full_attention"]}
LLAMA4_TOWER = {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8, "intermediate_size": 32}
GEMMA4 = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 4, "global_head_dim": 16}
GEMMA4 |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"num_kv_shared_layers": 2, "sliding_window": 4}

# For each model type: the options of its language model, and of its tower.
COMPOSITES = {
    "qwen3_5": (DELTA_NET | {"rope_parameters": THREE_AXES}, QWEN_TOWER),
    "qwen3_vl": ({"rope_parameters": THREE_AXES}, QWEN_TOWER | {"deepstack_visual_indexes": [0]}),
    "llama4": ({"num_local_experts": 2, "intermediate_size_mlp": 16}, TOWER | PATCHES | LLAMA4_TOWER),
    "mistral3": ({"model_type": "mistral"}, TOWER | PATCHES | {"model_type": "pixtral", "head_dim": 4}),
    "smolvlm": ({"model_type": "llama"}, TOWER | PATCHES),
    "gemma3": ({}, TOWER | PATCHES),
    "gemma4": (
        GEMMA4,
        TOWER | {"num_key_value_heads": 2, "head_dim": 4, "patch_size": 2, "position_embedding_size": 8},
    ),
}


def store_composite(kind, folder, **text):
    own_text, tower = COMPOSITES[kind]
    config = AutoConfig.for_model(kind, text_config=TEXT | own_text | text, vision_config=dict(tower))
    torch.manual_seed(0)
    for part in (AutoModelForImageTextToText.from_config(config), tiny_tokenizer()):
        part.save_pretrained(folder)
    return str(folder)
