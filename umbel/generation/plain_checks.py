"""Start-up checks that compare the logits of `model.generate` with those of the model's forward pass."""

import logging
from functools import partial

import torch
from transformers import PreTrainedModel

from umbel.generation.plain_calls import call_generate, image_inputs
from umbel.modeling.images import ImageReader
from umbel.modeling.layout_checks import logits_alone, probe_inputs
from umbel.modeling.probe import UnsupportedModelError, own_logits, probe_sequences, require_same_logits, run_probe
from umbel.modeling.traits import short_window
from umbel.types import Prompt, Sequence

logger = logging.getLogger(__name__)


def cache_options(model: PreTrainedModel) -> dict[str, bool]:
    """Return the `use_cache` setting under which `generate` matches the forward pass, or raise if neither does.

    Training scores tokens with the forward pass, so a KV cache that disagrees with it would sample from a different
    policy.
    """
    name, reasons = type(model).__name__, []
    for use_cache in (True, False):
        try:
            run_probe(model, partial(check_generate, padded=False, use_cache=use_cache))
        except UnsupportedModelError as reason:
            reasons.append(reason)
            continue
        if reasons:
            logger.warning("%s samples without a cache, which is slow, because with one %s.", name, reasons[0])
        return {"use_cache": use_cache}
    in_fp32 = "" if model.dtype == torch.float32 else ", or load this one in fp32 in case rounding is the cause"
    raise ValueError(
        f"{name} does not sample from the policy that would be trained: under `generate`, {reasons[0]}. "
        f"Choose another model{in_fp32}."
    )


def check_generate(model: PreTrainedModel, padded: bool, use_cache: bool = True) -> None:
    """Raise unless `generate` gives the same logits as the forward pass.

    Some models ignore the attention mask, count padding in their positions, or apply a sliding window only in the KV
    cache.
    """
    short, long = (tuple(pair.prompt.tolist()) for pair in probe_sequences(model)[1:3])
    prompts = [short if padded else long[::-1], long]
    options = {"max_new_tokens": 2, "use_cache": use_cache, "output_logits": True, "return_dict_in_generate": True}
    with short_window(model):
        output = call_generate(model, prompts, **options)
        pairs = [Sequence(ids, row[-2:]) for ids, row in zip(prompts, output.sequences.tolist(), strict=True)]
        require_same_logits(model, torch.stack(output.logits, dim=1).flatten(0, 1), own_logits(model, pairs))


def may_copy_images(model: PreTrainedModel, reader: ImageReader) -> bool:
    """Return whether `num_return_sequences` works with images. For some models, it scrambles the image patches."""
    try:
        run_probe(model, partial(_check_copies, reader=reader))
    except UnsupportedModelError:
        return False
    return True


def _check_copies(model: PreTrainedModel, reader: ImageReader) -> None:
    prompts = [Prompt(pair.prompt, images=pair.images) for pair in probe_inputs(model, reader, images=2) if pair.images]
    options = {"max_new_tokens": 1, "do_sample": True, "num_return_sequences": 2}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    output = call_generate(
        model, [each.ids for each in prompts], **options, **image_inputs(prompts, reader, model.device)
    )
    expected = logits_alone(model, [Sequence(each.ids, [0], images=each.images) for each in prompts], reader)
    require_same_logits(model, output.logits[0], expected.repeat_interleave(2, dim=0))
