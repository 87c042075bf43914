"""Sampling tokens from logits. No shape or branch depends on a tensor's values, so there is no host sync."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from umbel.generation.engine.rows import Row
from umbel.generation.grammar import Matcher, fill_masks
from umbel.generation.protocol import Sampling
from umbel.kernels.bitmasks import unpacked
from umbel.kernels.compiler import Compiler
from umbel.kernels.draw import draw, logprobs_of
from umbel.kernels.filters import filter_logits
from umbel.utils.tensors import index_tensor

_KERNELS: tuple[Callable[..., Any], ...] = draw, logprobs_of, filter_logits


def filter_options(sampling: Sampling) -> tuple[int, float, float, bool]:
    return int(sampling.top_k), float(sampling.top_p), float(sampling.min_p), sampling.min_p_first


class Chooser:
    """The sampler, which applies the repetition penalty, the temperature and top-k/top-p/min-p filtering in turn.

    The log-probabilities that it returns reflect the temperature and any grammar. They reflect the filters only if
    `sampling.reports_filtered` is set.
    """

    def __init__(self, sampling: Sampling, vocabulary: int, device: torch.device) -> None:
        self.sampling, self.mask_bytes = sampling, -(-vocabulary // 8)
        self._vocabulary, self._device = vocabulary, device

    def seen(self, rows: Sequence[Row]) -> Tensor | None:
        """Return a `[rows, vocabulary]` mask of the tokens in each row, or None without a repetition penalty."""
        if self.sampling.repetition_penalty == 1:
            return None
        return torch.stack([self._marked(row.ids) if row.seen is None else row.seen for row in rows])

    def allowed(self, matchers: Sequence[Matcher | None]) -> Tensor:
        """Return the bitmask of the tokens that each row may sample next."""
        fill_masks(matchers, table := np.empty((len(matchers), self.mask_bytes), np.uint8))
        return torch.from_numpy(table).to(self._device, non_blocking=True)

    def __call__(
        self,
        logits: Tensor,
        uniform: Tensor,
        seen: Tensor | None,
        allowed: Tensor | None,
        compiler: Compiler | None = None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Sample a token for each row, and mark it in `seen`.

        Returns:
            The tokens, their log-probabilities, and if `sampling.top_logprobs` is set, a `[rows, 2, k]` tensor with the
            ids and the log-probabilities of the likeliest tokens. Ids are exact in fp32.
        """
        sampling = self.sampling
        if allowed is not None:
            logits = logits.masked_fill(~unpacked(allowed, 0, logits.size(1)), -torch.inf)
        if not sampling.top_logprobs:
            return *self._draw(logits, uniform, seen, compiler), None
        if sampling.reports_filtered:
            filtering = compiler(filter_logits) if compiler else filter_logits
            logits = filtering(logits, float(sampling.temperature), *filter_options(sampling))
        values, ids = logits.topk(min(sampling.top_logprobs, logits.size(1)))
        if sampling.reports_filtered:
            logits = torch.full_like(logits, -torch.inf).scatter(1, ids, values)
        tokens, logprobs = self._draw(logits, uniform, seen, compiler)
        gaps = (values.float() - logits.gather(1, tokens[:, None]).float()) / sampling.temperature
        top = torch.stack([ids.float(), logprobs[:, None] + gaps], dim=1)
        return tokens, logprobs, F.pad(top, (0, sampling.top_logprobs - top.size(2)), value=-torch.inf)

    def _draw(
        self, logits: Tensor, uniform: Tensor, seen: Tensor | None, compiler: Compiler | None
    ) -> tuple[Tensor, Tensor]:
        sampling, temperature = self.sampling, float(self.sampling.temperature)
        drawing, scoring, filtering = (compiler(each) if compiler else each for each in _KERNELS)
        if sampling.reports_filtered or not (sampling.reshapes or sampling.greedy):
            return drawing(logits, uniform, temperature)

        shaped = logits
        if seen is not None:
            shaped = logits.float()
            penalized = torch.where(
                shaped < 0, shaped * sampling.repetition_penalty, shaped / sampling.repetition_penalty
            )
            shaped = torch.where(seen[:, : shaped.size(1)], penalized, shaped)
        if sampling.greedy:
            tokens = shaped.argmax(-1)
        else:
            tokens, _ = drawing(filtering(shaped, temperature, *filter_options(sampling)), uniform, temperature)
        if seen is not None:
            seen.scatter_(1, tokens[:, None], True)
        return tokens, scoring(logits, tokens, temperature)

    def _marked(self, ids: list[int]) -> Tensor:
        blank = torch.zeros(self._vocabulary, dtype=torch.bool, device=self._device)
        return blank.scatter_(0, index_tensor([token for token in ids if token >= 0], self._device), True)
