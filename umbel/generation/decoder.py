"""The engine as a generation back end."""

from dataclasses import replace

from transformers import PreTrainedModel

from umbel.generation.engine.engine import Engine
from umbel.generation.engine.proofs import EngineProof
from umbel.generation.mixture import Mixture
from umbel.generation.protocol import GenerationBackend, Sampling
from umbel.generation.waves import WaveBudget
from umbel.modeling.target import Target
from umbel.modeling.vision import Vision


class SharedPromptDecoder(GenerationBackend):
    """Each call has an `Engine` of its own, so training gets all the memory back and nothing goes stale.

    A completion depends on its prompt and seed alone, not on the batch or the rank that drew it.

    Args:
        target: Where and how it will run. By default, where the model is and under the present autocast.
        sampling: An example of how it will be asked to sample.
        vision: For prompts with images.

    Raises:
        UnsupportedModelError: If the engine does not reproduce the model's own logits.
    """

    name = "decoder"
    preemptions: int

    def __init__(
        self,
        model: PreTrainedModel,
        budget: WaveBudget,
        teacher: PreTrainedModel | None = None,
        *,
        target: Target | None = None,
        sampling: Sampling | None = None,
        vision: Vision | None = None,
    ) -> None:
        self._model, self.budget, self.preemptions = model, budget, 0
        example = replace(sampling or Sampling(max_tokens=1), mixture=Mixture(teacher, 0.5) if teacher else None)
        self.proof = EngineProof(model, example, target, vision)

    def stream(self, sampling: Sampling) -> Engine:
        return Engine(self._model, sampling, self.budget, proof=self.proof, on_preemptions=self._count_preemptions)

    def _count_preemptions(self, count: int) -> None:
        self.preemptions += count
