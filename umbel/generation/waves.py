"""The memory budget for sampling, and the splitting of a rollout into waves: batches that are sampled one by one."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from umbel.modeling.footprint import Footprint
from umbel.modeling.target import Target
from umbel.types import Prompt
from umbel.utils.memory import free_bytes
from umbel.utils.models import whole_shape
from umbel.utils.tensors import index_tensor

_FLOAT_BYTES = 4
_SHARE_OF_FREE = 0.9
_DEFAULT_BUDGET_BYTES = 4 * 2**30


@dataclass(frozen=True)
class WaveBudget:
    """A memory budget for sampling, with conservative estimates of what uses it. All values are in bytes.

    Attributes:
        total: The whole budget.
        cached_token: The size of one token in the KV cache, in fp32.
        prefilled_token: The activations of one token during a prefill.
        logits_row: The logits of one sequence in a decoding step, with their temporary copies.
    """

    total: int
    cached_token: int
    prefilled_token: int
    logits_row: int

    @classmethod
    def for_model(cls, model: PreTrainedModel, gibibytes: float | None = None) -> "WaveBudget":
        """Return a budget of `gibibytes` for `model`.

        On a GPU, the default is 90% of the memory that stays free once the engine has made its copy of the weights. On
        other devices, it is 4 GiB.
        """
        if gibibytes is not None:
            total = int(gibibytes * 2**30)
        elif model.device.type == "cuda":
            copy = Footprint.of(model, Target.of(model).precision).engine_copy
            total = max(int(_SHARE_OF_FREE * (free_bytes(model.device) - copy)), 0)
        else:
            total = _DEFAULT_BUDGET_BYTES
        vocabulary, width = whole_shape(model.get_input_embeddings().weight)
        return cls(
            total,
            cached_token=cached_sizes(model)[0] * _FLOAT_BYTES,
            prefilled_token=16 * width * _FLOAT_BYTES,
            logits_row=6 * vocabulary * _FLOAT_BYTES,
        )

    def combined_with(self, other: "WaveBudget") -> "WaveBudget":
        """Return a budget with the same total and the summed costs of two models that decode together."""
        return WaveBudget(
            self.total, *(ours + theirs for ours, theirs in zip(astuple(self)[1:], astuple(other)[1:], strict=True))
        )

    def waves(self, prompts: Sequence[Prompt], max_tokens: int, shares_prompts: bool) -> Iterator[list[Prompt]]:
        """Split `prompts` into consecutive batches that fit the budget. A batch of one prompt may exceed it."""
        wave: list[Prompt] = []
        distinct: set[Hashable] = set()
        longest = 0
        for prompt in prompts:
            distinct.add(prompt.key)
            longest = max(longest, len(prompt.ids))
            rows = len(wave) + 1
            prompt_tokens = longest * (len(distinct) if shares_prompts else rows)
            cost = prompt_tokens * (self.cached_token + self.prefilled_token)
            cost += rows * (max_tokens * self.cached_token + self.logits_row)
            if wave and cost > self.total:
                yield wave
                wave, distinct, longest = [], {prompt.key}, len(prompt.ids)
            wave.append(prompt)
        if wave:
            yield wave


def cache_itemsize(model: PreTrainedModel, dtype: torch.dtype, is_int8: bool) -> float:
    """Return the mean number of bytes per value in the KV cache. In int8, each key and value also has an fp32 scale."""
    values, vectors = cached_sizes(model)
    return 1 + _FLOAT_BYTES * vectors / values if is_int8 else dtype.itemsize


def cached_sizes(model: PreTrainedModel) -> tuple[int, int]:
    """Return how many values one token adds to the KV cache over all layers, and how many vectors they form.

    The layers are counted one by one, because Gemma 4's differ in size and its last ones reuse earlier keys and values.
    """
    config: Any = model.config.get_text_config()
    width = whole_shape(model.get_input_embeddings().weight)[1]
    count = getattr(config, "num_hidden_layers", 1) - (getattr(config, "num_kv_shared_layers", None) or 0)
    kinds = getattr(config, "layer_types", None) or [None] * count
    total = vectors = 0
    for number in (number for number, kind in enumerate(kinds[:count]) if kind not in ("linear_attention", "conv")):
        layer = config.per_layer_config[number] if getattr(config, "is_heterogeneous", False) else config
        heads = getattr(layer, "num_attention_heads", None) or 1
        head_width = getattr(layer, "head_dim", None) or width // heads
        widths = (getattr(layer, name, None) or head_width for name in ("qk_head_dim", "v_head_dim"))
        key_heads = getattr(layer, "num_key_value_heads", None) or heads
        total, vectors = total + key_heads * sum(widths), vectors + 2 * key_heads
    return total or width, vectors


def pad_left(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """Pad the rows on the left, and return them with a mask of the real entries.

    Each row is padded with its own first entry, so padding adds no new token for a repetition penalty to act on.
    """
    width = max(map(len, rows))
    padded = index_tensor([[row[0]] * (width - len(row)) + list(row) for row in rows], device)
    starts = index_tensor([[width - len(row)] for row in rows], device)
    return padded, torch.arange(width, device=device) >= starts
