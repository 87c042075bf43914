"""Bounding the memory of sampling, by cutting a rollout into waves that are sampled one after another."""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from umbel.types import Ids, Prompt
from umbel.utils.tensors import index_tensor

_FLOAT_BYTES = 4
_DEFAULT_BUDGET_BYTES = 4 * 2**30


@dataclass(frozen=True)
class WaveBudget:
    """A memory budget and generous estimates of what counts against it, all in bytes."""

    total: int
    cached_token: int
    prefilled_token: int
    logits_row: int

    @classmethod
    def for_model(cls, model: PreTrainedModel, gibibytes: float | None = None) -> "WaveBudget":
        """By default a quarter of a GPU's memory: of its total, so that waves are the same on every run."""
        if gibibytes is not None:
            total = int(gibibytes * 2**30)
        elif model.device.type == "cuda":
            total = torch.cuda.get_device_properties(model.device).total_memory // 4
        else:
            total = _DEFAULT_BUDGET_BYTES
        config = model.config.get_text_config()
        vocabulary, width = model.get_input_embeddings().weight.shape
        heads = getattr(config, "num_attention_heads", None) or 1
        head_width = getattr(config, "head_dim", None) or width // heads
        widths = (getattr(config, name, None) or head_width for name in ("qk_head_dim", "v_head_dim"))
        cached_width = (getattr(config, "num_key_value_heads", None) or heads) * sum(widths)
        return cls(
            total,
            cached_token=getattr(config, "num_hidden_layers", 1) * cached_width * _FLOAT_BYTES,
            prefilled_token=16 * width * _FLOAT_BYTES,
            logits_row=6 * vocabulary * _FLOAT_BYTES,
        )

    def combined_with(self, other: "WaveBudget") -> "WaveBudget":
        """The same total, for two models that decode in step."""
        return WaveBudget(
            self.total, *(ours + theirs for ours, theirs in zip(astuple(self)[1:], astuple(other)[1:], strict=True))
        )

    beside = combined_with  # its released name

    def waves(self, prompts: Sequence[Prompt], max_tokens: int, shares_prompts: bool) -> Iterator[list[Prompt]]:
        """Consecutive runs of `prompts`, each within the budget unless it is a single prompt."""
        wave: list[Prompt] = []
        distinct: set[Ids] = set()
        longest = 0
        for prompt in prompts:
            distinct.add(prompt.ids)
            longest = max(longest, len(prompt.ids))
            rows = len(wave) + 1
            prompt_tokens = longest * (len(distinct) if shares_prompts else rows)
            cost = prompt_tokens * (self.cached_token + self.prefilled_token)
            cost += rows * (max_tokens * self.cached_token + self.logits_row)
            if wave and cost > self.total:
                yield wave
                wave, distinct, longest = [], {prompt.ids}, len(prompt.ids)
            wave.append(prompt)
        if wave:
            yield wave


def pad_left(rows: Sequence[Sequence[int]], device: torch.device) -> tuple[Tensor, Tensor]:
    """The rows aligned at their ends, and the mask of real entries.

    A row is padded with its own first entry, so a repetition penalty never meets a token that the row lacks.
    """
    width = max(map(len, rows))
    padded = index_tensor([[row[0]] * (width - len(row)) + list(row) for row in rows], device)
    starts = index_tensor([[width - len(row)] for row in rows], device)
    return padded, torch.arange(width, device=device) >= starts
