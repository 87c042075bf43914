"""Umbel's engine, wrapped as a generation backend."""

from collections import Counter
from dataclasses import replace

from transformers import PreTrainedModel

from umbel.generation.engine.checks import EngineOptions, EngineProof
from umbel.generation.engine.engine import Engine
from umbel.generation.mixture import Mixture
from umbel.generation.protocol import GenerationBackend, Sampling
from umbel.generation.waves import WaveBudget
from umbel.modeling.target import Target
from umbel.modeling.vision import Vision


class SharedPromptDecoder(GenerationBackend):
    """A generation backend that samples with Umbel's engine.

    Each call creates a new `Engine`, so training gets all the memory back and no stale weights or KV cache entries
    remain. A completion depends only on its prompt and seed, not on the batch or the rank that sampled it.

    Args:
        target: The device and compute dtype to run with. The default is the model's device and the current autocast.
        sampling: Typical sampling settings, which the start-up checks use.
        vision: The image processing settings, if prompts may have images.

    Raises:
        UnsupportedModelError: If the engine does not reproduce the model's own logits.
    """

    name = "decoder"

    def __init__(
        self,
        model: PreTrainedModel,
        budget: WaveBudget,
        teacher: PreTrainedModel | None = None,
        *,
        target: Target | None = None,
        sampling: Sampling | None = None,
        vision: Vision | None = None,
        options: EngineOptions | None = None,
    ) -> None:
        self._model, self.budget, self.counts = model, budget, Counter()
        example = replace(sampling or Sampling(max_tokens=1), mixture=Mixture(teacher, 0.5) if teacher else None)
        self.proof = EngineProof(model, example, target, vision, options)

    def stream(self, sampling: Sampling) -> Engine:
        return Engine(self._model, sampling, self.budget, proof=self.proof, counts=self.counts)
