"""A request, and its state inside the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from umbel.arrays import top_records
from umbel.generation.engine.pages import BLANK, Chain, Page
from umbel.generation.grammar import Grammar, Matcher
from umbel.types import Images, Prompt

_ODD = 0x9E3779B1


@dataclass(frozen=True)
class Request:
    """A request for one completion.

    Attributes:
        ids: The token ids of the prompt.
        seed: The random seed. Equal requests give equal completions, so give each member of a group its own seed.
        max_tokens: The maximum length of the completion. The default is `Sampling.max_tokens`.
        images: The images in the prompt, in the format of `Prompt.images`.
        grammar: The grammar that the completion must follow. Umbel sets it for a harness's structured outputs.
    """

    ids: Sequence[int]
    seed: int
    max_tokens: int | None = None
    images: Images = ()
    grammar: Grammar | None = None

    @classmethod
    def of(cls, prompt: Prompt) -> "Request":
        """Create the request for a prompt.

        Only the low 32 bits of the seed are used, so that a run samples the same tokens in every release of Umbel.
        """
        return cls(prompt.ids, prompt.seed % 2**32, images=prompt.images)


@dataclass(eq=False)
class Row:
    """The state of one request, which occupies one row of the decoding batch.

    While the row is running, the KV cache holds all of its `ids` except the last.

    Attributes:
        ids: The prompt followed by the sampled tokens. Image tokens are replaced by their image's hash key.
        limit: The maximum number of tokens to sample.
        matcher: The row's progress through its grammar, if it has one.
        versions: The weight version of each sampled token, up to the last call of `record_version`.
        context: The pages that the row had when it was admitted, which it shares with its group.
        start: The number of tokens in `context`.
        own: The pages that the row has allocated since it was admitted.
        seen: A mask over the vocabulary of the tokens in the row, if there is a repetition penalty.
        source: The slot from which the next step reads the row's recurrent states.
        slot: The slot to which the next step writes the row's recurrent states.
        shift: The offset that the row's images add to the position ids of the text after them.
        experts: The routes of the row's first tokens, as far as they have been read from the device.
        top: The likeliest tokens at each sampled position, as consecutive arrays in the format that `Chooser` returns.
    """

    ids: list[int]
    seed: int
    limit: int
    images: Images = ()
    matcher: Matcher | None = None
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
    experts: NDArray[Any] | None = None
    top: list[NDArray[Any]] = field(default_factory=list)
    _uniform: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))

    @property
    def left(self) -> int:
        return self.limit - len(self.logprobs)

    @property
    def prompt_length(self) -> int:
        return len(self.ids) - len(self.logprobs)

    @property
    def drawn(self) -> list[int]:
        return self.ids[self.prompt_length :]

    def matcher_after(self, pending: Sequence[int] = ()) -> Matcher | None:
        """Return the matcher after the sampled tokens and then `pending`, which have not been appended to the row."""
        if matcher := self.matcher:
            ahead = max(matcher.length - len(self.logprobs), 0)
            matcher.advance([*self.ids[self.prompt_length + matcher.length :], *pending[ahead:]])
        return matcher

    def record_version(self, version: int) -> None:
        """Record `version` as the weight version of every sampled token that has none yet."""
        self.versions += [version] * (len(self.logprobs) - len(self.versions))

    def before_image(self, length: int) -> int:
        """Return `length`, or the start of the image if a prefix of that length would end inside one."""
        return next((span.start for span in self.images if span.start < length < span.stop), length)

    def own_tokens_after(self, count: int) -> int:
        """Return the number of tokens in the row's own pages once it has sampled `count` more."""
        return len(self.ids) - 1 - self.start + min(count, self.left)

    def uniform(self, count: int) -> NDArray[np.float32]:
        """Return the uniform random numbers for the next `count` tokens, or fewer if the row has fewer tokens left."""
        if len(self._uniform) < min(needed := len(self.logprobs) + count, self.limit):
            high, low = divmod(self.seed % 2**64, 2**32)
            # The CPU generator uses only the low 32 bits of its seed.
            generator = torch.Generator().manual_seed(low ^ high * _ODD % 2**32)
            size = min(max(4 * needed, 1024), self.limit)  # with one seed, a longer draw starts with the shorter one
            self._uniform = (1 - torch.rand(size, generator=generator, device="cpu")).numpy()
        return self._uniform[len(self.logprobs) :][:count]

    def top_records(self) -> NDArray[Any] | None:
        if not self.top:
            return None
        ids, logprobs = np.concatenate(self.top).swapaxes(0, 1)
        return top_records(ids.clip(min=0), logprobs)

    def extend(
        self, tokens: Sequence[int], logprobs: Sequence[float], stop_ids: Sequence[int], top: NDArray[Any] | None = None
    ) -> None:
        """Append sampled tokens until the row reaches a stop token or its limit."""
        self.top += [] if top is None else [top.copy()]
        for token, logprob in zip(tokens, logprobs, strict=True):
            if self.is_done:
                return
            self.ids.append(token)
            self.logprobs.append(logprob)
            self.is_done = token in stop_ids or not self.left
