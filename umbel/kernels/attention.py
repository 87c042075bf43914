"""What a model's layer asks of any attention."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from umbel.tree import Integers, PrefixTree

Positions = TypeVar("Positions", Tensor, Integers)


class Sight(NamedTuple):
    """The options that decide which keys a query sees. Layers with the same sight share a mask."""

    window: int | None = None
    chunk: int | None = None
    two_way: bool = False

    def earliest(self, positions: Positions) -> Positions:
        """The first position that a query at each of `positions` sees."""
        back = positions % self.chunk if self.chunk else positions
        return positions - (back.clip(max=self.window - 1) if self.window else back)

    def latest(self, positions: Positions, ahead: Positions) -> Positions:
        """The last position that it sees, if its image goes on for `ahead` more tokens."""
        if not self.two_way:
            return positions
        return positions + (ahead.clip(max=self.chunk - 1 - positions % self.chunk) if self.chunk else ahead)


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

    @property
    def sight(self) -> Sight:
        return Sight(self.window, self.chunk, self.two_way)

    def cap(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap


def drained(output: Tensor, normalizer: Tensor, sinks: Tensor) -> Tensor:
    """What `sinks` leave of `output`. `normalizer` is its softmax's log-denominator, and lacks its last axis."""
    return (output * (normalizer - sinks).sigmoid()[..., None]).to(output.dtype)


class Attention(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Take `[1, heads, tokens, width]` and return `[1, tokens, heads, width]`."""


class TreeAttention:
    """An `Attention` that gives each token of a tree's row exactly the keys that it would see in its own sequence.

    Attributes:
        least_tokens: In a compiled layer, a shorter row would need a graph of its own.
    """

    least_tokens = 0

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree, self._device = tree, device

    @staticmethod
    def refusal(query: Tensor, value: Tensor, options: AttentionOptions) -> str | None:
        """Why it cannot serve such a call, in words that complete "because …"."""
        return None

    def prepare(self, sights: Iterable[Sight]) -> None:
        """Do the host's work for layers with these sights now, because a compiled layer cannot."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        raise NotImplementedError
