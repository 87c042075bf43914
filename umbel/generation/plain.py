"""Sampling with `model.generate`, for the models and options that Umbel's engine does not support."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    LogitsProcessor,
    LogitsProcessorList,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    StoppingCriteriaList,
    StopStringCriteria,
    SuppressTokensLogitsProcessor,
)

from umbel.generation.mixture import Mixture
from umbel.generation.plain_calls import call_generate, image_inputs
from umbel.generation.plain_checks import cache_options, check_generate, may_copy_images
from umbel.generation.protocol import GenerationBackend, Sampling
from umbel.generation.waves import WaveBudget, pad_left
from umbel.modeling.images import ImageReader, require_reader
from umbel.modeling.probe import UnsupportedModelError, run_probe
from umbel.modeling.vision import Vision
from umbel.types import Completion, Prompt, keyed
from umbel.utils.models import as_ids, inference
from umbel.utils.seeds import seeded
from umbel.utils.tensors import index_tensor


class PlainGenerate(GenerationBackend):
    """A generation backend that calls `model.generate`.

    The same prompts and seeds give the same completions only if they are batched in the same way.

    Args:
        options: Additional fields of `GenerationConfig`.
        vision: The image processing settings, if prompts may have images.
    """

    name = "generate"
    budget: WaveBudget

    def __init__(
        self,
        model: PreTrainedModel,
        budget: WaveBudget,
        tokenizer: PreTrainedTokenizerBase | None = None,
        options: Mapping[str, Any] | None = None,
        teacher: PreTrainedModel | None = None,
        vision: Vision | None = None,
    ) -> None:
        self._model = model
        self.budget = budget
        self._reader = ImageReader(model, vision) if vision else None
        self._may_copy = self._reader is not None and may_copy_images(model, self._reader)
        self._options = dict(options or {})
        stop_strings = self._options.pop("stop_strings", None)
        self._stop_strings = StopStringCriteria(tokenizer, stop_strings) if stop_strings else None
        try:
            for each in (model, teacher) if teacher else (model,):
                run_probe(each, partial(check_generate, padded=True))
            self._may_pad = True
        except UnsupportedModelError:
            self._may_pad = False
            self._options = cache_options(model) | self._options

    def generate(self, prompts: Sequence[Prompt], sampling: Sampling) -> list[Completion]:
        # A prompt is padded with its own first token, so padding is unsafe if that is an image token.
        may_pad = self._may_pad and not any(each.ids[0] == span.token for each in prompts for span in each.images)
        runs = groupby(prompts, key=lambda prompt: may_pad or len(prompt.ids))
        waves = [wave for _, run in runs for wave in self.budget.waves([*run], sampling.max_tokens, False)]
        with inference(self._model):
            return [completion for wave in waves for completion in self._sample(wave, sampling)]

    def _sample(self, prompts: list[Prompt], sampling: Sampling) -> list[Completion]:
        recorder = _LogprobRecorder(sampling.temperature)
        mixer = [_Mixer(sampling.mixture, prompts, sampling.temperature, self._reader)] if sampling.mixture else []
        suppressors = [SuppressTokensLogitsProcessor([each], self._model.device) for each in as_ids(sampling.barred_id)]
        copies = _copies_with_images(prompts) if self._may_copy and not sampling.greedy else 1
        options = {
            "do_sample": not sampling.greedy,
            "max_new_tokens": sampling.max_tokens,
            "eos_token_id": list(sampling.stop_ids) or None,
            "logits_processor": LogitsProcessorList([*suppressors, *mixer, recorder, *sampling.processors()]),
            "stopping_criteria": StoppingCriteriaList([self._stop_strings] if self._stop_strings else []),
            **({} if sampling.greedy else {"top_k": 0}),  # transformers defaults to top_k=50
            **({"num_return_sequences": copies} if copies > 1 else {}),
            **self._options,
            **image_inputs(prompts[::copies], self._reader, self._model.device),
        }
        with seeded(*(prompt.seed for prompt in prompts)):
            sequences = call_generate(self._model, [prompt.ids for prompt in prompts[::copies]], **options)

        logprobs = recorder.finish(sequences)
        start = sequences.size(1) - logprobs.size(1)
        rows = zip(sequences[:, start:].tolist(), logprobs.tolist(), self._string_ends(sequences, start), strict=True)
        return [
            replace(sampling.completion(ids[:end], row_logprobs), finished=True)
            if end
            else sampling.completion(ids, row_logprobs)
            for ids, row_logprobs, end in rows
        ]

    def _string_ends(self, sequences: Tensor, start: int) -> list[int]:
        """Return the length at which each completion reached a stop string, or 0 if it reached none.

        The padding after a stop string would otherwise be mistaken for a stop token.
        """
        if self._stop_strings is None:
            return [0] * len(sequences)
        ends = range(start + 1, sequences.size(1) + 1)
        met = torch.stack([self._stop_strings(sequences[:, :end], None) for end in ends], dim=1)
        return ((met.int().argmax(1) + 1) * met.any(1)).tolist()


class _Mixer(LogitsProcessor):
    """A logits processor that mixes in the teacher's distribution.

    The teacher runs once per token, with its own KV cache if it returns `past_key_values`.
    """

    def __init__(self, mixture: Mixture, prompts: list[Prompt], temperature: float, reader: ImageReader | None) -> None:
        self._mixture, self._prompts = mixture, prompts
        self._reader = ImageReader(mixture.teacher, reader.vision) if reader else None
        self._temperature = temperature
        self._real = pad_left([prompt.ids for prompt in prompts], mixture.teacher.device)[1].long()
        self._cache = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        mask = F.pad(self._real, (0, input_ids.size(1) - self._real.size(1)), value=1)
        new = slice(None if self._cache is None else -1, None)
        ids, positions = self._mixture.readable(input_ids[:, new]), (mask.cumsum(-1) - 1).clamp(min=0)[:, new]
        inputs = {"attention_mask": mask, "position_ids": positions, "past_key_values": self._cache, "use_cache": True}
        if any(prompt.images for prompt in self._prompts):
            inputs["position_ids"] = self._positions(input_ids)[..., new]
            if self._cache is None:
                spans = [span for prompt in self._prompts for span in prompt.images]
                inputs |= require_reader(self._reader).inputs(spans, ids := input_ids)
        with inference(self._mixture.teacher):
            output = self._mixture.teacher(input_ids=ids, logits_to_keep=1, **inputs)
        self._cache = output.get("past_key_values")
        return self._mixture.logits(scores, output.logits[:, -1], self._temperature)

    def _positions(self, input_ids: Tensor) -> Tensor:
        reader, drawn = require_reader(self._reader), [0] * (input_ids.size(1) - self._real.size(1))
        rows = [reader.positions(keyed([*each.ids, *drawn], each.images), each.images) for each in self._prompts]
        table = np.zeros((max(map(len, rows)), *input_ids.shape), dtype=np.int64)
        for number, row in enumerate(rows):
            table[:, number, -row.shape[1] :] = row
        return index_tensor(table if len(table) > 1 else table[0], input_ids.device)


class _LogprobRecorder(LogitsProcessor):
    """A logits processor that records the log-probability of each sampled token.

    It keeps each step's distribution only until the token is known, whereas `output_scores` would keep all of them.
    """

    def __init__(self, temperature: float) -> None:
        self._temperature = temperature
        self._pending: Tensor | None = None
        self._columns: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._record(input_ids)
        self._pending = (scores.float() / self._temperature).log_softmax(-1)
        return scores

    def finish(self, sequences: Tensor) -> Tensor:
        self._record(sequences)
        return torch.cat(self._columns, dim=1)

    def _record(self, input_ids: Tensor) -> None:
        if self._pending is not None:
            self._columns.append(self._pending.gather(1, input_ids[:, -1:]))


def _copies_with_images(prompts: list[Prompt]) -> int:
    """Return how many times each prompt repeats consecutively, so that `generate` can encode its images once."""
    counts = (len(list(run)) for _, run in groupby(prompts, key=lambda prompt: prompt.key))
    return math.gcd(*counts) if all(prompt.images for prompt in prompts) else 1
