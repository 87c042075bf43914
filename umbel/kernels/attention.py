"""What a model's layer asks of any attention."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from umbel.tree import PrefixTree


@dataclass(frozen=True)
class AttentionOptions:
    """A query sees the last `window` positions, its own included."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0

    def cap(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap


class Attention(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Take `[1, heads, tokens, width]` and return `[1, tokens, heads, width]`."""


class TreeAttention:
    """An `Attention` that gives each token of a tree's row exactly the keys that it would see in its own sequence."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree, self._device = tree, device

    @staticmethod
    def refusal(query: Tensor, value: Tensor, options: AttentionOptions) -> str | None:
        """Why it cannot serve such a call, in words that complete "because …"."""
        return None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        raise NotImplementedError
