"""The start-up measurement of how far an int8 KV cache moves a model's log-probabilities."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import torch
from transformers import PreTrainedModel

from umbel import types
from umbel.generation.engine.decoding import Decoding
from umbel.generation.engine.limits import Limits, page_size
from umbel.generation.engine.rows import Row
from umbel.generation.engine.runner import Kernels
from umbel.generation.protocol import Sampling
from umbel.kernels.draw import logprobs_of
from umbel.modeling.images import ImageReader
from umbel.modeling.layout_checks import probe_inputs
from umbel.modeling.probe import own_logits
from umbel.modeling.target import Target
from umbel.modeling.traits import context_length
from umbel.utils.models import inference

logger = logging.getLogger(__name__)

_TOKENS = 48
_BF16_GAP = 0.02  # nats per token. This stands in for the model's own gap if that is smaller, as it is in fp32.
_MAX_MULTIPLE = 3


def require_small_gap(
    model: PreTrainedModel, target: Target, kernels: Kernels, readers: Sequence[ImageReader], has_states: bool
) -> None:
    """Raise if the gap between the engine and the model's forward pass is far larger with int8 than without."""
    with inference(model):
        plain, int8 = (
            _gap(model, target, replace(kernels, drafts=0, int8=is_int8), readers, has_states)
            for is_int8 in (False, True)
        )
    found = f"by {int8:.2g} nats per token on average, compared with {plain:.2g} without it"
    if not int8 <= _MAX_MULTIPLE * max(plain, _BF16_GAP):
        raise ValueError(
            f"An int8 KV cache is too inexact for {type(model).__name__}: the engine's log-probabilities then differ "
            f"from the model's own {found}. Remove `kv_cache_dtype`."
        )
    logger.info("With an int8 KV cache, the engine's log-probabilities differ from the model's own %s.", found)


def _gap(
    model: PreTrainedModel, target: Target, kernels: Kernels, readers: Sequence[ImageReader], has_states: bool
) -> float:
    """Sample a few completions, and return their mean absolute log-probability gap from the model's forward pass."""
    reader = next(iter(readers), None)
    prompts = [each.prompt.tolist() for each in probe_inputs(model, reader, images=0)]
    tokens = min(_TOKENS, (context_length(model) or 2 * _TOKENS) - max(map(len, prompts)))
    rows = [Row(list(prompt), seed, tokens) for seed, prompt in enumerate(prompts)]
    sampling = Sampling(tokens, barred_id=reader.vision.token if reader else None)
    limits = Limits(page_size(target), 32, 32, 16, 64, steps=8, pads=target.is_accelerator, states=16 * has_states)
    with closing(Decoding(model, sampling, target, kernels, limits, readers)) as decoding:
        decoding.scheduler.waiting.extend(rows)
        while not all(row.is_done for row in rows):
            decoding.advance()
    with target.autocast():
        logits = own_logits(model, [types.Sequence(tuple(row.ids[:-tokens]), tuple(row.drawn)) for row in rows])
    if (barred := sampling.barred_id) is not None:
        logits[:, barred : barred + 1] = -torch.inf
    drawn = torch.tensor([row.drawn for row in rows], device=logits.device).flatten()
    reported = torch.tensor([row.logprobs for row in rows]).flatten()
    return (logprobs_of(logits, drawn, 1.0).cpu() - reported).abs().mean().item()
