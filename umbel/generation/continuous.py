"""Sampling with the continuous batching of transformers."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedModel

from umbel.generation.protocol import EngineError, GenerationBackend, Sampling
from umbel.generation.waves import WaveBudget
from umbel.modeling.twin import half_twin
from umbel.types import Completion, Prompt
from umbel.utils.seeds import derive_seed, seeded

NO_IMAGES = "Continuous batching takes no images. Turn `use_transformers_continuous_batching` off."

_PAGE_TOKENS = 256
# Without flash attention, a forward pass attends over the keys of all its requests with one dense mask.
_BATCH_TOKENS = 2048


class ContinuousBatching(GenerationBackend):
    """A generation backend that uses the continuous batching of transformers.

    The same prompts and seeds give the same completions only if they are batched in the same way.

    Args:
        options: Fields of `ContinuousBatchingConfig`, which override the sizes that this class computes.
    """

    name = "continuous"
    budget: WaveBudget
    renormalizes = True

    def __init__(self, model: PreTrainedModel, budget: WaveBudget, options: Mapping[str, Any] | None = None) -> None:
        self._model = model
        self.budget = budget
        self._options = dict(options or {})

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Completion]:
        if any(prompt.images for prompt in prompts):
            raise NotImplementedError(NO_IMAGES)
        generation = GenerationConfig(
            do_sample=not sampling.greedy,
            max_new_tokens=sampling.max_tokens,
            eos_token_id=list(sampling.stop_ids) or -1,
        )
        if not sampling.greedy:
            filters = {"top_k": sampling.top_k, "top_p": sampling.top_p, "min_p": sampling.min_p or None}
            generation.update(temperature=float(sampling.temperature), **filters)
        batching = self._batching_config(prompts, sampling.max_tokens)
        with seeded(batching.seed):  # the batching manager reseeds the global generator
            inputs = [list(prompt.ids) for prompt in prompts]
            # `generate_batch` changes the model's mode and attention, and runs in a thread without our autocast. It
            # therefore gets a copy that is already in the compute dtype.
            results = half_twin(self._model).generate_batch(inputs, generation, batching, progress_bar=False).values()

        errors = [result.error for result in results if result.error]  # `generate_batch` only logs failures
        if errors or len(results) != len(prompts):
            raise EngineError(
                f"Continuous batching finished {len(results) - len(errors)} of {len(prompts)} completions: "
                f"{errors[0] if errors else 'its thread stopped'}. Check `transformers_continuous_batching_config`, "
                "or turn `use_transformers_continuous_batching` off."
            )
        return [sampling.completion(result.generated_tokens, result.logprobs) for result in results]

    def _batching_config(self, prompts: Sequence[Prompt], max_tokens: int) -> ContinuousBatchingConfig:
        """Size the KV cache for these prompts. By default, it would take nearly all free memory."""
        page = self._options.get("page_size") or self._options.get("block_size") or _PAGE_TOKENS
        pages = [math.ceil((len(prompt.ids) + max_tokens) / page) + 1 for prompt in prompts]
        affordable = self.budget.total // (page * self.budget.cached_token)
        layer_kinds = len(set(getattr(self._model.config.get_text_config(), "layer_types", None) or [None]))
        defaults = {
            "page_size": page,
            "num_blocks": layer_kinds * max(min(sum(pages), affordable), 2 * max(pages)),
            "max_batch_tokens": min(sum(len(prompt.ids) for prompt in prompts), _BATCH_TOKENS),
            "auto_switch_to_flash": self._model.device.type != "cpu",
        }
        ours = {"return_logprobs": True, "seed": derive_seed(*(prompt.seed for prompt in prompts)) % 2**31}
        return ContinuousBatchingConfig(**defaults | self._options | ours)
