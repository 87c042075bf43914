"""From logits to tokens, with no shape or branch that depends on a value."""

from collections.abc import Sequence

import torch
from torch import Tensor

from umbel.generation.engine.rows import Row
from umbel.generation.protocol import Sampling
from umbel.kernels.compiler import Compiler
from umbel.kernels.draw import draw, logprobs_of
from umbel.utils.tensors import index_tensor


class Chooser:
    """Applies the penalty, the temperature and the cuts, in that order. Only the temperature is in what it reports."""

    def __init__(self, sampling: Sampling, vocabulary: int, device: torch.device) -> None:
        self.sampling = sampling
        self._vocabulary, self._device = vocabulary, device
        self._cuts = sampling.cuts()

    def seen(self, rows: Sequence[Row]) -> Tensor | None:
        """`[rows, vocabulary]`: the ids that each row has, if a penalty needs them."""
        if self.sampling.repetition_penalty == 1:
            return None
        return torch.stack([self._marked(row.ids) if row.seen is None else row.seen for row in rows])

    def __call__(
        self, logits: Tensor, uniform: Tensor, seen: Tensor | None, compiler: Compiler | None = None
    ) -> tuple[Tensor, Tensor]:
        """Each row's token and its log-probability. The token is marked in `seen`."""
        sampling, temperature = self.sampling, float(self.sampling.temperature)
        drawing, scoring = (compiler(draw), compiler(logprobs_of)) if compiler else (draw, logprobs_of)
        if not sampling.reshapes and not sampling.greedy:
            return drawing(logits, uniform, temperature)

        shaped = logits.float()
        if seen is not None:
            penalized = torch.where(
                shaped < 0, shaped * sampling.repetition_penalty, shaped / sampling.repetition_penalty
            )
            shaped = torch.where(seen[:, : shaped.size(1)], penalized, shaped)
        if sampling.greedy:
            tokens = shaped.argmax(-1)
        else:
            tokens, _ = drawing(self._cuts(None, shaped / temperature), uniform, 1.0)
        if seen is not None:
            seen.scatter_(1, tokens[:, None], True)
        return tokens, scoring(logits, tokens, temperature)

    def _marked(self, ids: list[int]) -> Tensor:
        blank = torch.zeros(self._vocabulary, dtype=torch.bool, device=self._device)
        return blank.scatter_(0, index_tensor([token for token in ids if token >= 0], self._device), True)
