"""From a config to completions: the choice of back end, and a user's own `rollout_func`."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from umbel.generation import GenerationBackend, PlainGenerate, Sampling, SharedPromptDecoder, WaveBudget
from umbel.modeling.head import float32_head
from umbel.modeling.probe import UnsupportedModelError
from umbel.modeling.traits import context_length
from umbel.trainers.sampling_config import SamplingConfig
from umbel.types import Completion, Prompt, Sample
from umbel.utils.models import as_ids, base_model, stop_ids
from umbel.utils.prompts import PromptEncoder

logger = logging.getLogger(__name__)

_ROLLOUT_KEYS = ("prompt_ids", "completion_ids", "logprobs", "env_mask")


def prompt_encoder(model: nn.Module, tokenizer: PreTrainedTokenizerBase, args: SamplingConfig) -> PromptEncoder:
    context = context_length(base_model(model))
    if context is None and args.max_completion_length is None:
        raise ValueError("This model states no context length to fill. Give `max_completion_length` a value.")
    room = None if context is None else context - (args.max_completion_length or 1)
    if room is not None and room < 1:
        raise ValueError(
            f"`max_completion_length={args.max_completion_length}` leaves no room for a prompt in the model's context "
            f"of {context} tokens. Lower it."
        )
    template_options: Any = args.chat_template_kwargs or {}
    return PromptEncoder(tokenizer, room, args.max_prompt_length, template_options, not args.remove_unused_columns)


class Sampler:
    """Draws completions from `model` as `args` asks."""

    def __init__(
        self, model: nn.Module, tokenizer: PreTrainedTokenizerBase, args: SamplingConfig, fp32_head: bool = False
    ) -> None:
        self._model = base_model(model)
        self._fp32_head = fp32_head
        self._fills_context = args.max_completion_length is None
        self._sampling = Sampling(
            max_tokens=args.max_completion_length or context_length(self._model) or 0,
            stop_ids=as_ids(args.generation_option("eos_token_id")) or stop_ids(self._model, tokenizer),
            temperature=args.temperature,
            top_k=args.top_k or 0,
            top_p=args.top_p,
            min_p=args.min_p or 0.0,
            repetition_penalty=args.repetition_penalty,
            greedy=not args.generation_option("do_sample", True),
        )
        self.backend = _choose_backend(self._model, tokenizer, args)

    def __call__(self, prompts: Sequence[Prompt]) -> list[Sample]:
        sampling = self._sampling
        if self._fills_context:
            sampling = replace(sampling, max_tokens=sampling.max_tokens - max(len(prompt.ids) for prompt in prompts))
        with float32_head(self._model) if self._fp32_head else nullcontext():
            completions = self.backend.generate(prompts, sampling)
        return [Sample(prompt, completion) for prompt, completion in zip(prompts, completions, strict=True)]

    def read_rollout(self, prompts: Sequence[Prompt], output: Any) -> list[Sample]:
        """The samples in what a `rollout_func` returned for `prompts`."""
        if not isinstance(output, Mapping) or not {"prompt_ids", "completion_ids"} <= output.keys():
            found = f"the keys {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
            raise ValueError(f"`rollout_func` returned {found}. Return a dict with 'prompt_ids' and 'completion_ids'.")
        columns = {key: _per_prompt(key, values, len(prompts)) for key, values in output.items()}
        return [
            self._read_sample(prompt, {key: values[place] for key, values in columns.items()})
            for place, prompt in enumerate(prompts)
        ]

    def _read_sample(self, prompt: Prompt, fields: dict[str, Any]) -> Sample:
        prompt_ids, ids, logprobs, env_mask = (fields.pop(key, None) for key in _ROLLOUT_KEYS)
        if prompt_ids is None or ids is None or not len(prompt_ids):
            raise ValueError(
                f"`rollout_func` must give row {prompt.index} a completion, and at least one prompt token."
            )
        completion = Completion(ids, not len(ids) or int(ids[-1]) in self._sampling.stop_ids, logprobs)
        return Sample(replace(prompt, ids=prompt_ids), completion, () if env_mask is None else env_mask, fields)


def _choose_backend(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, args: SamplingConfig
) -> GenerationBackend:
    budget = WaveBudget.for_model(model, args.generation_memory_gb)
    options = args.generate_only_options()
    if args.generation_backend != "generate":
        try:
            if options:
                raise UnsupportedModelError(f"only that takes {sorted(options)}")
            return SharedPromptDecoder(model, budget)
        except UnsupportedModelError as reason:
            if args.generation_backend == "decoder":
                raise ValueError(
                    f"The shared-prompt decoder cannot serve {type(model).__name__}, because {reason}. Set "
                    "`generation_backend='auto'`."
                ) from reason
            logger.warning("%s samples through `model.generate`, because %s.", type(model).__name__, reason)
    return PlainGenerate(model, budget, tokenizer, options)


def _per_prompt(key: str, values: Any, count: int) -> Sequence[Any]:
    if isinstance(values, str | Mapping) or not hasattr(values, "__len__"):
        if values is not None and key in _ROLLOUT_KEYS:
            raise ValueError(f"`rollout_func` returned {values!r:.80} for {key!r}. Return a list for each prompt.")
        return [values] * count
    if len(values) != count:
        raise ValueError(
            f"`rollout_func` returned {len(values)} entries for {key!r}, but was given {count} prompts. They are "
            "already repeated once for each completion, so return one entry for each."
        )
    return values
