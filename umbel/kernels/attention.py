"""What a model's layer asks of any attention."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from umbel.tree import PrefixTree


@dataclass(frozen=True)
class AttentionOptions:
    """How a layer attends.

    Attributes:
        window: A query sees no key that is this many positions before it, or more.
        chunk: A query sees only keys whose position, divided by this, is the same as its own.
        sinks: For each head, a score that takes a share of the softmax and has no value.
        two_way: Whether an image's tokens see its later ones too.
        borrows_keys: Whether the keys and values are those of the last layer with the same window.
    """

    scale: float
    window: int | None = None
    softcap: float | None = None
    dropout: float = 0.0
    chunk: int | None = None
    sinks: Tensor | None = None
    two_way: bool = False
    borrows_keys: bool = False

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
