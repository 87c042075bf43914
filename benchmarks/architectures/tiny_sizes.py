"""The sizes of the tiny models, keyed by the names of config fields."""

from typing import Any

from tests.support.models import BOS, EOS, PAD

VOCABULARY, WIDTH, HEADS = 64, 64, 4
HEAD = WIDTH // HEADS
SPECIAL_IDS = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "decoder_start_token_id": BOS}

# The first pattern that matches a name gives its size.
SIZES = [
    # As in real models, these are longer than Umbel's start-up checks. The sweep's sequences are longer still.
    (r"(sliding|attention|keep|local_attention)_window(_size|_len)?|window_size|local_attention", 17),
    (r"attention_chunk_size|floor_scale|log_scaling_n_floor|rel_extent|original_max_position_embeddings", 19),
    (r"index_topk|indexer_budget|index_pool_size|(\w+_)?chunk_(size|length)", 16),
    (r"(index_)?block_size|index_compression|index_kpool|index_num_(local|sink)_tokens|index_topk_blocks", 4),
    (r"index_num_heads|scale_emb", 2),
    (r"max_(position_embeddings|seq_len|target_positions)|n_positions|n_ctx|context_length", 128),
    (r"\w*vocab(_size)?(_per_layer_input|_base)?", VOCABULARY),
    # Experts
    (r"num_experts_per_tok(en)?|moe_(k|topk|top_k)|top_k_experts|n_group|num_expert_group|zero_expert_num", 2),
    (r"topk_group|first_k_dense_replace|attn_layer_offset|num_kv_shared_layers", 1),
    (r"\w*num_(local_)?experts|n_routed_experts", 4),
    # Heads
    (r"qk_(rope|nope)_head_dim|rotary_dim|hidden_size_per_layer_input", HEAD // 2),
    (r"mamba_(d_head|head_?dim)", 2 * HEAD),
    (r"\w*head_(dim|size)|d_head|\w*dim_head|d_kv|kv_channels", HEAD),
    (r"\w*(key_value|kv|key)_heads|num_query_groups|(mamba_)?n_groups|o_groups", 2),
    (r"\w*heads?(_per_layer)?", HEADS),
    # Widths
    (r"mamba_d_ssm", 2 * WIDTH),
    (r"\w*(state_size|d_state)", 4),
    (r"\w*(rank|multiple_of|divisible_by)|split_ngram_parts|codebook_size|num_embeddings", 16),
    (r"\w*(intermediate|ffn|mlp|expert|feed_forward)_(hidden_)?(size|dim)(_mlp)?|d_ff|dff|dim_ff|d_inner", 48),
    (r"\w*(hidden_(size|dim)|embed(ding)?_(dim|size)|(proj|projection|output|input)_dims?)", WIDTH),
    (r"d_model|n_embd|emb_dim|lru_width|dim_model_base|codebook_dim|hidden_size_global|hidden_sizes", WIDTH),
    (r"adapter_(in_dim|out_dim|input_size)|(base|latent|downsample)_channels", WIDTH),
    # Depths that `_fewer_layers` leaves
    (r"(\w+_)?(encoder|decoder|input|output|recurrent)_layers|num_(blocks|layers_per_stack)|\w*depth", 2),
    (r"vision_feature_layer", 1),
    (r"\w+_layer_period|\w+_every_n_layers|layer_group_size|[LH]_cycles", 2),
]

# The variants are tried in turn until the model's forward pass runs. They also fill in fields that default to None.
_UNSET = {"head_dim": HEAD, "num_key_value_heads": 2, "num_experts_per_tok": 2, "n_routed_experts": 4}
_UNSET |= {
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "sliding_window": 17,
    "vocabulary_map": {"<image>": 40},
}
_UNSET |= {"indexer_n_heads": HEADS, "indexer_kv_heads": 1, "indexer_head_dim": HEAD, "indexer_budget": 16}
_UNSET |= {"indexer_compress_ratio": 4}
VARIANTS: list[dict[str, Any]] = [
    {},
    _UNSET,
    {"num_key_value_heads": HEADS, "num_kv_heads": HEADS, "num_query_groups": HEADS},
]

# Overrides for default configs that lack a required value, or a kind of layer that the real checkpoints have.
COMPLETIONS: dict[str, dict[str, Any]] = {
    "gemma4_text": {"num_kv_shared_layers": 1, "enable_moe_block": True, "num_experts": 4}
    | {"top_k_experts": 2, "moe_intermediate_size": 48},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 100.0}}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 100.0, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "dory": {"layer_types": ["sliding_attention", "mlp", "full_attention", "mlp"] * 3, "num_hidden_layers": 12}
    | {"n_input_layers": 4, "n_recurrent_layers": 4, "n_output_layers": 4},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "4/8", "spatial_target_layers": [1]},
    "kolibri1_1": {
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "num_hidden_layers": 3,
    }
    | {"index_layers": [1], "kv_source_layers": [0, 1, 1], "mlp_only_layers": [0]},
    "mistral4": {"head_dim": HEAD},
    "paddleocr_vl_text": {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": []}},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 40},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 40},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": {"axial_pos_embds": False},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"layers_block_type": ["linear_attention", "hybrid", "hybrid"], "attention_hidden_size": 2 * WIDTH},
    "zamba2": {"attention_hidden_size": 2 * WIDTH, "attention_head_dim": 2 * HEAD, "num_key_value_heads": HEADS},
    "apertus1p5": {"image_token_offset": 32, "audio_token_offset": 48},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": HEAD},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "lfm2": {"layer_types": ["conv", "full_attention"], "full_attn_idxs": [1]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"head_dim": 2 * HEAD},
}
