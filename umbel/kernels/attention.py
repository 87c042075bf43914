"""The interface between a model's attention layers and Umbel's attention kernels."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from umbel.tree import Integers, PrefixTree

Positions = TypeVar("Positions", Tensor, Integers)


class Sight(NamedTuple):
    """The attention options that determine which keys a query attends to. Layers with equal values share a mask."""

    window: int | None = None
    chunk: int | None = None
    two_way: bool = False

    def earliest(self, positions: Positions) -> Positions:
        """Return the first position that a query at each of `positions` attends to."""
        back = positions % self.chunk if self.chunk else positions
        return positions - (back.clip(max=self.window - 1) if self.window else back)

    def latest(self, positions: Positions, ahead: Positions) -> Positions:
        """Return the last position that each query attends to, given that its image continues for `ahead` tokens."""
        if not self.two_way:
            return positions
        return positions + (ahead.clip(max=self.chunk - 1 - positions % self.chunk) if self.chunk else ahead)


@dataclass(frozen=True)
class AttentionOptions:
    """The attention settings of one layer.

    Attributes:
        window: The sliding window size. A query attends only to keys that are fewer than `window` positions before it.
        chunk: The chunk size for chunked attention. A query attends only to keys with the same `position // chunk`.
        sinks: The attention sink of each head, which is an extra score in the softmax that has no value vector.
        two_way: Whether attention is bidirectional among the tokens of an image.
        borrows_keys: Whether the layer reuses the keys and values of the last layer with the same window.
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


def apply_sinks(output: Tensor, normalizer: Tensor, sinks: Tensor) -> Tensor:
    """Rescale an attention `output` as if `sinks` had been part of its softmax.

    `normalizer` is the log-sum-exp of the scores, and has the shape of `output` without the last dimension.
    """
    return (output * (normalizer - sinks).sigmoid()[..., None]).to(output.dtype)


class Attention(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Attend over inputs of shape `[1, heads, tokens, width]`, and return `[1, tokens, heads, width]`."""


class TreeAttention:
    """An `Attention` over a flattened prefix tree. Each token attends to the same keys as in its own sequence."""

    def __init__(self, tree: PrefixTree, device: torch.device) -> None:
        self._tree, self._device = tree, device

    @staticmethod
    def refusal(query: Tensor, value: Tensor, options: AttentionOptions) -> str | None:
        """Return why the kernel does not support this call, as a clause that follows "because", or else None."""
        return None

    @staticmethod
    def padded_length(tokens: int) -> int:
        """Return the row length that the kernel needs. A row for compiled layers is padded once, and not per layer."""
        return tokens

    def prepare(self, sights: Iterable[Sight]) -> None:
        """Do the host-side setup for layers with these masks in advance, because a compiled layer cannot do it."""

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        raise NotImplementedError
