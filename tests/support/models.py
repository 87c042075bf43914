"""Tiny random models of many architectures, and a tokenizer for them."""

import random
import string
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
import transformers
from packaging.version import Version
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from umbel.losses.head import score_head
from umbel.scoring.scorer import as_rows
from umbel.types import Sequence

PAD, BOS, EOS = 0, 1, 2
TOKENS = ["<pad>", "<s>", "</s>", *string.ascii_lowercase, " ", ":", "ab"]
VOCABULARY = len(TOKENS)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role[0] }}:{{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}a:{{ opening }}{% endif %}"
)


def tiny_tokenizer(adds_bos=False, for_grammars=False):
    """A token for each letter, and one for "ab", so that some ids do not survive decoding and encoding again."""
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(TOKENS)}, [("a", "b")]))
    core.decoder = decoders.ByteLevel() if for_grammars else decoders.Fuse()  # llguidance does not know `Fuse`
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT_TEMPLATE, **special)


@dataclass(frozen=True)
class Architecture:
    """A model type, and the paths that it must take."""

    model_type: str
    options: dict = field(default_factory=dict)
    shares_prompts: bool = True
    decodes: bool | None = None

    @property
    def backend(self):
        return "decoder" if (self.shares_prompts if self.decodes is None else self.decodes) else "generate"


ATTENTION = {"intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
HEADS = {"num_attention_heads": 4}
MIXED_WINDOWS = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.0}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 4,
    "long_factor": [3.0] * 4,
    "original_max_position_embeddings": 13,
}

DELTA_NET = ATTENTION | {"layer_types": ["linear_attention", "full_attention"]}
DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 4, "linear_num_key_heads": 2}
DELTA_NET |= {"linear_num_value_heads": 4}
MAMBA2 = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 4, "mamba_chunk_size": 16}
GEMMA4 = ATTENTION | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 |= {"sliding_window": 4, "global_head_dim": 16, "num_kv_shared_layers": 2, "final_logit_softcapping": 4.0}
GEMMA4 |= {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": VOCABULARY}
LLAMA4 = ATTENTION | {"attention_chunk_size": 5, "no_rope_layers": [1, 0], "floor_scale": 4, "attn_scale": 0.5}
LLAMA4 |= {"intermediate_size_mlp": 48, "num_local_experts": 2, "router_aux_loss_coef": 0.0}
SHARED = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,  # large enough for a wrong position or mask to show
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
# Before this version, LFM2's layers pass no keywords to their convolution.
PASSES_KEYWORDS = Version(transformers.__version__) >= Version("5.27")

ARCHITECTURES = {
    "llama": Architecture("llama", ATTENTION),
    "llama-tied": Architecture("llama", ATTENTION | {"tie_word_embeddings": True}),
    "qwen2": Architecture("qwen2", ATTENTION),
    "qwen2-window": Architecture("qwen2", ATTENTION | MIXED_WINDOWS | {"use_sliding_window": True}),
    "qwen3": Architecture("qwen3", ATTENTION),
    "qwen3-moe": Architecture("qwen3_moe", ATTENTION | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16}),
    "mistral-window": Architecture("mistral", ATTENTION | {"sliding_window": 4}),
    "mixtral": Architecture("mixtral", ATTENTION | EXPERTS | {"num_local_experts": 4}),
    "gemma": Architecture("gemma", ATTENTION),
    "gemma2-soft-caps": Architecture(
        "gemma2",
        ATTENTION
        | MIXED_WINDOWS
        | {"attn_implementation": "eager"}  # under "sdpa", older transformers leaves the cap out
        | {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 5},
    ),
    "gemma3-window": Architecture("gemma3_text", ATTENTION | MIXED_WINDOWS | {"query_pre_attn_scalar": 8}),
    "cohere-logit-scale": Architecture("cohere", ATTENTION | {"logit_scale": 0.3}),
    "granite-logit-scale": Architecture("granite", ATTENTION | {"logits_scaling": 3.0, "attention_multiplier": 0.2}),
    "phi-head-bias": Architecture("phi", HEADS | {"intermediate_size": 48}),
    "gpt2-learned-positions": Architecture("gpt2", HEADS),
    "opt-learned-positions": Architecture("opt", HEADS | {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2}),
    "gpt-neox": Architecture("gpt_neox", HEADS | {"intermediate_size": 48}),
    "phi3-long-rope": Architecture(
        "phi3", ATTENTION | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 13}, decodes=False
    ),
    "bloom-alibi": Architecture("bloom", HEADS, shares_prompts=False),
    "falcon-alibi": Architecture("falcon", HEADS | {"alibi": True}, shares_prompts=False),
    "gpt-neo-local": Architecture(
        "gpt_neo", HEADS | {"attention_types": [[["local", "global"], 1]], "window_size": 4}, shares_prompts=False
    ),
    "gpt-oss-sinks": Architecture("gpt_oss", ATTENTION | MIXED_WINDOWS | EXPERTS | {"num_local_experts": 4}),
    "llama4-chunks": Architecture("llama4_text", LLAMA4),
    "gemma4-shared-keys": Architecture("gemma4_text", GEMMA4),
    "qwen3.5-delta-net": Architecture("qwen3_5_text", DELTA_NET),
    "qwen3-next-delta-net": Architecture(
        "qwen3_next",
        DELTA_NET | EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    ),
    "granite4-mamba2": Architecture(
        "granitemoehybrid",
        HEADS
        | MAMBA2
        | {"layer_types": ["mamba", "attention"], "shared_intermediate_size": 48}
        | {"num_local_experts": 0, "router_aux_loss_coef": 0.0},
    ),
    "falcon-h1-mamba2": Architecture("falcon_h1", ATTENTION | MAMBA2 | {"mamba_d_ssm": 64}),
    "lfm2-convolution": Architecture(
        "lfm2", ATTENTION | {"layer_types": ["conv", "full_attention"]}, shares_prompts=PASSES_KEYWORDS
    ),
    "jamba-recurrent": Architecture(
        "jamba",
        ATTENTION
        | {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1}
        | {"mamba_d_state": 4, "use_mamba_kernels": False, "router_aux_loss_coef": 0.0},
        shares_prompts=False,
    ),
    "mamba": Architecture("mamba", {"state_size": 4}, shares_prompts=False),
}


def tiny_config(name="llama", **overrides):
    architecture = ARCHITECTURES[name]
    return AutoConfig.for_model(architecture.model_type, **SHARED | architecture.options | overrides)


def tiny_model(name="llama", seed=0, **overrides):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(tiny_config(name, **overrides), dtype=torch.float32)
    if (bias := getattr(model.get_output_embeddings(), "bias", None)) is not None:
        torch.nn.init.normal_(bias)
    return model.eval()


def naive_logits(model, prompt, completion):
    """The logits that predict each completion token, from the model's own forward on this sequence alone."""
    ids = torch.tensor([[*prompt, *completion[:-1]]], device=model.device)
    inputs = {
        name: F.pad(each, (0, len(completion) - 1)) if name.endswith("token_type_ids") else each
        for name, each in getattr(prompt, "inputs", {}).items()
    }
    logits = model(input_ids=ids, use_cache=False, **inputs).logits[0, len(prompt) - 1 :].float()
    barred = getattr(prompt, "barred", None)
    return logits if barred is None else logits.index_fill(-1, torch.tensor(barred, device=logits.device), -1e4)


def naive_scores(model, prompt, completion, temperature=1.0, allowed=None):
    """Each completion token's log-probability and entropy. `allowed` has a list of ids, or None, for each token."""
    logits = naive_logits(model, prompt, completion) / temperature
    if allowed is not None:
        ids = range(logits.size(1))
        is_barred = [[each is not None and n not in each for n in ids] for each in allowed]
        logits = logits.masked_fill(torch.tensor(is_barred, device=logits.device), -1e9)
    logprobs = logits.log_softmax(-1)
    return logprobs[range(len(completion)), list(completion)], -(logprobs.exp() * logprobs).sum(-1)


def allowed_ids(completion):
    """The set of ids in each token's recorded bitmask, or None for a token that had none."""
    masks = [None] * completion.length if completion.allowed is None else completion.allowed
    return [mask and {n for n in range(8 * len(mask)) if mask[n // 8] >> n % 8 & 1} for mask in masks]


def flat(tensors):
    return torch.cat([tensor.detach().flatten().double().cpu() for tensor in tensors])


def relative_error(actual, expected):
    assert expected.norm() > 0, "the comparison is empty"
    return ((actual - expected).norm() / expected.norm()).item()


def random_pairs(common, prompts, completions):
    """Prompts of `common` shared tokens and then each of these lengths, each with completions of these lengths."""
    draw = random.Random(0)

    def tokens(count):
        return tuple(draw.choices(range(3, VOCABULARY), k=count))

    start = tokens(common)
    return [Sequence(prompt, tokens(n)) for prompt in [start + tokens(n) for n in prompts] for n in completions]


def read_scores(head, targets, _sequences):
    """A reader for `Scorer.run` that returns each token's log-probability and entropy."""
    return score_head(head, targets, entropy=True)[:2]


def scored_rows(scorer, sequences):
    """Return the log-probabilities and the entropies, each as zero-padded `[sequences, completion tokens]`."""
    return as_rows(scorer.run(sequences, read_scores), [len(each.completion) for each in sequences])


def assert_scores_match(scorer, pairs, temperature, tolerance=1e-4):
    """The values, and the gradient of a random mix of them, are those of one sequence at a time."""
    parameters = list(scorer.model.parameters())
    mix = torch.randn(2, len(pairs), 1024, generator=torch.Generator().manual_seed(0)).to(scorer.model.device)
    with scorer.active():
        ours = torch.stack(scored_rows(scorer, pairs))
        mix = mix[..., : ours.size(-1)]
        our_gradient = torch.autograd.grad((ours * mix).sum(), parameters)

    naive = torch.zeros_like(ours)
    for row, pair in enumerate(pairs):
        scores = naive_scores(scorer.model, pair.prompt.tolist(), pair.completion.tolist(), temperature)
        naive[:, row, : len(pair.completion)] = torch.stack(scores)
    assert relative_error(flat([ours]), flat([naive])) < tolerance / 10
    assert relative_error(flat(our_gradient), flat(torch.autograd.grad((naive * mix).sum(), parameters))) < tolerance
