"""Full-size models with random weights, and prompts for them. Nothing is downloaded."""

import math
import random
from dataclasses import dataclass

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

PAD, EOS = 0, 1
_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
SHAPES = {  # the shapes of Qwen3 models
    "tiny": (512, 64, 128, 2, 8),
    "0.6b": (151936, 1024, 3072, 28, 16),
    "1.7b": (151936, 2048, 6144, 28, 16),
    "8b": (151936, 4096, 12288, 36, 32),
}


@dataclass(frozen=True)
class Workload:
    """The shape of one optimizer step. A `group` of 1 means KTO, and any other means GRPO.

    Attributes:
        common: The length of the prefix that all prompts share.
        own: The minimum and maximum number of tokens that a prompt has after that prefix.
        mean: The mean length that completions would have if they were not truncated at `longest`.
        alphabet: If not 0, completions consist of this many equally likely tokens. A model with random weights never
            repeats itself, whereas 3 gives the 1.5 tokens per pass that drafts reach on real text.
        scores_prompt: Whether all but the start of each prompt is trained on as a part of the completion. Training then
            sees a very long completion, which would take too long to decode.
    """

    prompts: int
    group: int
    common: int
    own: tuple[int, int]
    longest: int
    mean: int = 0
    alphabet: int = 0
    scores_prompt: bool = False

    def rows(self, steps: int, vocabulary: int) -> list[dict]:
        draw = random.Random(0)

        def text(count: int) -> str:
            return "".join(f" w{draw.randrange(3, vocabulary)}" for _ in range(count))

        start = text(self.common)
        rows = [{"prompt": start + text(draw.randint(*self.own))} for _ in range(steps * self.prompts)]
        for number, row in enumerate(rows if self.group == 1 else ()):
            row |= {"completion": text(draw.randint(self.longest // 11, self.longest)), "label": number % 2 == 0}
        return rows


WORKLOADS = {
    "reasoning": Workload(16, 8, 32, (64, 128), 512, mean=400),
    "medium": Workload(2, 8, 32, (64, 128), 2048, mean=1500),
    "long": Workload(16, 8, 32, (64, 128), 8192, mean=6000),
    "long and predictable": Workload(16, 8, 32, (64, 128), 8192, mean=6000, alphabet=3),
    "documents": Workload(8, 8, 512, (1024, 2048), 128, mean=100),
    "128,000 tokens": Workload(1, 2, 0, (127_744, 127_744), 256, mean=10**6, scores_prompt=True),
    "KTO": Workload(64, 1, 0, (50, 450), 550),
    "toy": Workload(2, 4, 5, (8, 16), 24, mean=10, alphabet=3),
    "long toy": Workload(1, 2, 0, (120, 120), 8, mean=10**6, scores_prompt=True),
}


def make_tokenizer(vocabulary: int) -> PreTrainedTokenizerFast:
    words = ["<pad>", "<eos>", "<unk>", *(f"w{number}" for number in range(3, vocabulary))]
    core = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>")


def make_model(shape: str, dtype: torch.dtype, device: str):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        "qwen3",
        **dict(zip(_SIZES, SHAPES[shape], strict=True)),
        head_dim=32 if shape == "tiny" else 128,
        num_key_value_heads=8,
        max_position_embeddings=131072,
        tie_word_embeddings=False,
        pad_token_id=PAD,
        eos_token_id=EOS,
        bos_token_id=None,
    )
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=dtype)


@torch.no_grad()
def set_mean_length(model, mean: int, alphabet: int = 0) -> None:
    """Give the stop token a probability of about 1 / `mean`, so that completion lengths vary as real ones do.

    Channel 0 of the residual stream is held constant, and only the logits of the stop token and the `alphabet` read it.
    """
    model.model.embed_tokens.weight[:, 0] = 0.05
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[0] = layer.mlp.down_proj.weight[0] = 0
    model.lm_head.weight[:, 0] = model.lm_head.weight[EOS] = 0
    ids = torch.randint(3, model.config.vocab_size, (4, 256), device=model.device)
    hidden = model.model(ids).last_hidden_state[:, 128:]
    normalizer, constant = model.lm_head(hidden).float().logsumexp(-1).mean(), hidden[..., 0].float().mean()
    if alphabet:
        model.lm_head.weight[3 : 3 + alphabet] = 0
        model.lm_head.weight[3 : 3 + alphabet, 0] = (normalizer + 6) / constant
        normalizer = normalizer + 6 + math.log(alphabet)
    model.lm_head.weight[EOS, 0] = (normalizer - math.log(mean)) / constant
