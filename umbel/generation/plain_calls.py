"""Helpers that call `model.generate` without the checkpoint's own generation defaults."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from umbel.generation.waves import pad_left
from umbel.modeling.images import ImageReader, require_reader
from umbel.types import Ids, Prompt


def image_inputs(prompts: list[Prompt], reader: ImageReader | None, device: torch.device) -> dict[str, Tensor]:
    if not (spans := [span for prompt in prompts for span in prompt.images]):
        return {}
    return require_reader(reader).inputs(spans, pad_left([prompt.ids for prompt in prompts], device)[0])


def call_generate(model: PreTrainedModel, prompts: list[Ids], **options: Any) -> Any:
    input_ids, mask = pad_left(prompts, model.device)
    defaults = {"use_cache": True, "pad_token_id": (options.get("eos_token_id") or [0])[0]}
    uncached = options.get("use_cache") is False and bool(mask.all())
    own_positions = model.register_forward_pre_hook(_drop_positions, with_kwargs=True) if uncached else nullcontext()
    with own_positions, _blank_generation_config(model):
        return model.generate(input_ids=input_ids, attention_mask=mask.long(), **(defaults | options))


def _drop_positions(_module: Any, _args: Any, keywords: dict[str, Any]) -> None:
    """Let the model compute its own position ids. `generate` counts from 0, but models such as RoBERTa do not."""
    keywords.pop("position_ids", None)


@contextmanager
def _blank_generation_config(model: PreTrainedModel) -> Iterator[None]:
    """Hide the checkpoint's generation config, from which transformers would fill in every unset option."""
    own = model.generation_config
    model.generation_config = GenerationConfig()
    try:
        yield
    finally:
        model.generation_config = own
