"""Proofs that a layout of many sequences gives each what the model's own forward does."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from umbel.modeling.attention import routed_attention
from umbel.modeling.images import ImageReader
from umbel.modeling.layout import TreeLayout, predicting_places
from umbel.modeling.probe import UnsupportedModelError, probe_pairs, require_same_logits
from umbel.modeling.traits import require_known_layers
from umbel.tree import Integers
from umbel.types import Sequence, joined

_ROUNDING = 1e-6


def prove_tree_layout(model: PreTrainedModel, reader: ImageReader | None = None) -> None:
    require_separate_branches(model)
    if reader:
        reader.read_masks(model)
    sequences = trial_pairs(model, reader, images=2)
    layout = TreeLayout(sequences, model.device, reader=reader)
    with routed_attention(model):
        logits = model(**layout.inputs()).logits[0, predicting_places(sequences, layout.places, model.device)]
    require_same_logits(model, logits, logits_alone(model, sequences, reader))


def require_separate_branches(model: PreTrainedModel) -> None:
    """A leak may be too small to tell from rounding in the logits, but a gradient that should be 0 is exactly 0."""
    require_known_layers(model)
    layout = TreeLayout(probe_pairs(model), model.device)
    with routed_attention(model):
        if reads_beyond(model, layout.inputs(), layout.tree.runs[-1].places):
            raise UnsupportedModelError("state leaks between the branches of a prefix tree in a trial run")


def reads_beyond(model: PreTrainedModel, inputs: dict[str, Any], places: Any) -> bool:
    """Whether the logits at `places` of one row depend on any other token. False for a model without a gradient."""
    leaves: list[Tensor] = []

    def as_leaf(_module: Any, _args: Any, output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(as_leaf):
        logits = model(**inputs).logits[0, places].float()
        try:
            (gradient,) = torch.autograd.grad(logits, leaves[0], torch.randn_like(logits))
        except (RuntimeError, IndexError):  # some quantised weights can only run forward
            return False
    sizes = gradient.flatten(0, -2).float().norm(dim=-1).cpu().numpy()
    return bool(np.delete(sizes, places).max() > _ROUNDING * sizes.max())


def trial_pairs(model: PreTrainedModel, reader: ImageReader | None, images: int) -> list[Sequence]:
    """Pairs of text, and with a reader, so many more that have equal words and different images."""
    if reader is None:
        return probe_pairs(model)

    def as_text(ids: Integers) -> Integers:
        return ids - (ids == reader.vision.token)

    texts = [Sequence(as_text(each.prompt), as_text(each.completion)) for each in probe_pairs(model)]
    examples = map(reader.vision.example, range(images))
    return [*texts, *(Sequence(ids, texts[0].completion, images=(span,)) for ids, span in examples)]


def logits_alone(model: PreTrainedModel, sequences: list[Sequence], reader: ImageReader | None) -> Tensor:
    """The logits that predict each completion token, from the model's own forward for each sequence."""
    rows = []
    for sequence in sequences:
        input_ids = torch.from_numpy(joined(sequence)).to(model.device)[None]
        dtype = model.get_input_embeddings().weight.dtype
        images = reader.vision.inputs(sequence.images, input_ids, dtype) if reader else {}
        output = model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), use_cache=False, **images)
        rows.append(output.logits[0, len(sequence.prompt) - 1 : -1])
    return torch.cat(rows)
