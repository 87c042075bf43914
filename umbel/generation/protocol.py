"""What every generation back end is asked, and what it answers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from umbel.types import Completion, Prompt


@dataclass(frozen=True)
class Sampling:
    """How to draw completions. Nothing else shapes them: a checkpoint's own sampling settings play no part."""

    max_tokens: int
    stop_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    greedy: bool = False

    def processors(self) -> LogitsProcessorList:
        """The steps from a model's logits to those that are sampled from."""
        steps = LogitsProcessorList()
        if self.repetition_penalty != 1:
            steps.append(RepetitionPenaltyLogitsProcessor(float(self.repetition_penalty)))
        if self.temperature != 1:
            steps.append(TemperatureLogitsWarper(float(self.temperature)))
        if self.top_k > 0:
            steps.append(TopKLogitsWarper(self.top_k))
        if self.top_p < 1:
            steps.append(TopPLogitsWarper(self.top_p))
        if self.min_p > 0:
            steps.append(MinPLogitsWarper(self.min_p))
        return steps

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


class GenerationBackend(Protocol):
    """Ids in, ids out. A back end samples from the model's current weights and leaves the model as it found it."""

    name: str

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Completion]:
        """One completion for each entry, in order. Repeat a prompt, with other seeds, to get several."""
