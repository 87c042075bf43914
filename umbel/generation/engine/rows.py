"""A request, and its state while the engine works on it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from umbel.generation.engine.pages import BLANK, Chain, Page
from umbel.types import Images, Prompt

_ODD = 0x9E3779B1


@dataclass(frozen=True)
class Request:
    """One completion to draw.

    Attributes:
        ids: The prompt.
        seed: Fixes the draws. Equal requests give equal completions, so give each of a group its own.
        max_tokens: By default, that of the engine's `Sampling`.
        images: Those in the prompt, as `Prompt.images` has them.
    """

    ids: Sequence[int]
    seed: int
    max_tokens: int | None = None
    images: Images = ()

    @classmethod
    def of(cls, prompt: Prompt) -> "Request":
        """With the low half of its seed alone, so that a run draws the same under every release."""
        return cls(prompt.ids, prompt.seed % 2**32, images=prompt.images)


@dataclass(eq=False)
class Row:
    """While it runs, the cache holds all its `ids` but the last.

    Attributes:
        ids: The prompt, and then what has been drawn. An image's tokens are its key.
        context: The pages that it came to the batch with, which its group shares. They hold `start` tokens.
        own: The pages that it has taken since.
        seen: Under a repetition penalty, which ids of the vocabulary it has.
        source, slot: For a recurrent model, where its next step finds its states, and where it leaves them.
        versions: Of the weights that drew its tokens, up to their last change.
        shift: What its images add to the positions that the model gets for the text after them.
    """

    ids: list[int]
    seed: int
    limit: int
    images: Images = ()
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    is_done: bool = False
    context: Chain = ()
    start: int = 0
    own: list[Page] = field(default_factory=list)
    seen: Tensor | None = None
    source: int = BLANK
    slot: int = BLANK
    shift: int | None = None
    _uniform: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))

    @property
    def left(self) -> int:
        return self.limit - len(self.logprobs)

    @property
    def drawn(self) -> list[int]:
        return self.ids[len(self.ids) - len(self.logprobs) :]

    def date(self, version: int) -> None:
        """The tokens that have no version yet were drawn by this one."""
        self.versions += [version] * (len(self.logprobs) - len(self.versions))

    def before_image(self, length: int) -> int:
        """`length`, or less where that many tokens would end within an image."""
        return next((span.start for span in self.images if span.start < length < span.stop), length)

    def own_tokens_after(self, steps: int) -> int:
        return len(self.ids) - 1 - self.start + min(steps, self.left)

    def uniform(self, count: int) -> NDArray[np.float32]:
        """The numbers that decide its next tokens. There are fewer if it has fewer left."""
        if len(self._uniform) < min(needed := len(self.logprobs) + count, self.limit):
            high, low = divmod(self.seed % 2**64, 2**32)
            generator = torch.Generator().manual_seed(low ^ high * _ODD % 2**32)  # it would keep the low half alone
            size = min(max(4 * needed, 1024), self.limit)  # a longer draw begins with the shorter one
            self._uniform = (1 - torch.rand(size, generator=generator, device="cpu")).numpy()
        return self._uniform[len(self.logprobs) :][:count]

    def extend(self, tokens: Sequence[int], logprobs: Sequence[float], stop_ids: Sequence[int]) -> None:
        """Take tokens up to its end."""
        for token, logprob in zip(tokens, logprobs, strict=True):
            if self.is_done:
                return
            self.ids.append(token)
            self.logprobs.append(logprob)
            self.is_done = token in stop_ids or not self.left
