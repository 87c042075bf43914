"""What every generation back end is asked, and what it answers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral

from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from umbel.generation.mixture import Mixture
from umbel.generation.stream import Stream
from umbel.generation.waves import WaveBudget
from umbel.types import Completion, Prompt


@dataclass(frozen=True)
class Sampling:
    """How to draw completions. Nothing else shapes them: a checkpoint's own sampling settings play no part.

    Attributes:
        min_p_first: Whether min-p cuts before top-p, as in vLLM, or after it, as in transformers.
        mixture: A teacher to mix in. Only the engine and `generate` can.
        max_length: The most tokens in a prompt and its completion together. Only the engine and streams keep to it.
        barred_id: It is never drawn, and log-probabilities are those without it. It is the image token.
    """

    max_tokens: int
    stop_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    greedy: bool = False
    regex: str | None = None
    min_p_first: bool = False
    mixture: Mixture | None = None
    max_length: int | None = None
    barred_id: int | None = None

    @property
    def reshapes(self) -> bool:
        """Whether more than the temperature stands between the model's distribution and the one sampled from."""
        return self.repetition_penalty != 1 or bool(self.cuts())

    def processors(self) -> LogitsProcessorList:
        """The steps from a model's logits to those that are sampled from."""
        return LogitsProcessorList([*self.scalings(), *self.cuts()])

    def scalings(self) -> LogitsProcessorList:
        steps = LogitsProcessorList()
        if self.repetition_penalty != 1:
            steps.append(RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty)))
        if self.temperature != 1:
            steps.append(TemperatureLogitsWarper(float(self.temperature)))
        return steps

    def cuts(self) -> LogitsProcessorList:
        steps = LogitsProcessorList()
        if self.top_k > 0:
            steps.append(TopKLogitsWarper(self.top_k))
        if self.top_p < 1:
            steps.append(TopPLogitsWarper(self.top_p))
        if self.min_p > 0:
            steps.insert(0 if self.min_p_first else len(steps), MinPLogitsWarper(self.min_p))
        return steps

    def renormalized_logprobs(self, logits: Tensor, history: Tensor, tokens: Tensor) -> Tensor:
        """The log-probability with which each of `tokens` is drawn, given its logits and the ids before it."""
        scaled, tokens = self.scalings()(history, logits), tokens.unsqueeze(-1)
        # A token that was drawn was kept, even if rounding puts it just outside the cut here.
        kept = self.cuts()(history, scaled).scatter(-1, tokens, scaled.gather(-1, tokens))
        return kept.log_softmax(-1).gather(-1, tokens).squeeze(-1)

    def limit_for(self, length: int, max_tokens: int | None) -> int:
        """The most tokens to draw after a prompt of `length`, for a request that asks for `max_tokens`."""
        limit = self.max_tokens if max_tokens is None else max_tokens
        if not isinstance(limit, Integral) or limit < 1:
            raise ValueError(f"A request's `max_tokens` is {limit!r}, but must be a whole number, at least 1.")
        if self.max_length is not None and (limit := min(limit, self.max_length - length)) < 1:
            raise ValueError(f"A prompt has {length} tokens, and no sequence may pass {self.max_length}. Cut it.")
        return int(limit)

    def completion(self, ids: Sequence[int], logprobs: Sequence[float]) -> Completion:
        """The completion that ends at the first stop token of `ids`."""
        stop = next((place for place, token in enumerate(ids) if token in self.stop_ids), None)
        length = len(ids) if stop is None else stop + 1
        if any(map(math.isnan, logprobs[:length])):
            raise FloatingPointError(
                "The model's logits were not finite while sampling. Its weights have probably diverged: resume from "
                "an earlier checkpoint with a lower `learning_rate`, or use bf16 rather than fp16."
            )
        return Completion(tuple(ids[:length]), finished=stop is not None, logprobs=tuple(logprobs[:length]))


class EngineError(RuntimeError):
    """A generation engine cannot be reached, is set up wrongly, or does not hold the trained weights."""


class GenerationBackend(ABC):
    """Ids in, ids out. A back end leaves the trained model and the global random generators as it found them.

    Attributes:
        name: For messages.
        renormalizes: Whether its log-probabilities are those after the penalty and the cuts, not just the temperature.
        limits_each_prompt: Whether it keeps to `Sampling.max_length`.
        stale_remedy: What to do if it disagrees with the trained model just after a sync.
        budget: The memory that it may use, if it samples in this process. A change applies from the next call.
        preemptions: How many requests have been preempted because the KV cache was full, if it counts them.
    """

    name: str
    renormalizes = False
    limits_each_prompt = False
    stale_remedy = ""
    budget: WaveBudget | None = None
    preemptions: int | None = None

    @abstractmethod
    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Completion]:
        """One completion for each entry, in order. Repeat a prompt, with other seeds, to get several."""

    def stream(self, sampling: Sampling) -> Stream | None:
        """One in which each request advances on its own, until the weights change. None if it has only `generate`."""
        return None

    def sync(self) -> Sequence["GenerationBackend"]:
        """Get ready to generate from the model's current weights. Every rank calls this together.

        Returns:
            The engines to which this rank has just sent weights, so that the caller can check each.
        """
        return ()

    def rest(self) -> None:  # noqa: B027 - optional
        """Free what training could use until the next `sync`."""

    def close(self) -> None:  # noqa: B027 - optional
        """Free everything for good."""
