"""Start-up checks that a batch layout gives each sequence the same results as the model's own forward pass."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from umbel.modeling.attention import routed_attention
from umbel.modeling.images import ImageReader
from umbel.modeling.layout import TreeLayout, predicting_places
from umbel.modeling.probe import UnsupportedModelError, own_logits, probe_sequences, require_same_logits
from umbel.modeling.routing import compare_despite_routing, fixed_experts
from umbel.modeling.traits import require_known_layers
from umbel.tree import Integers
from umbel.types import Sequence
from umbel.utils.tensors import index_tensor

_ROUNDING = 1e-6


def check_tree_layout(model: PreTrainedModel, reader: ImageReader | None = None) -> None:
    require_separate_branches(model)
    if reader:
        reader.read_masks(model)
    sequences = probe_inputs(model, reader, images=2)
    layout = TreeLayout(sequences, model.device, reader=reader)
    places = index_tensor(predicting_places(sequences, layout.places), model.device)

    def compare() -> None:
        with routed_attention(model):
            logits = model(**layout.inputs()).logits[0, places]
        require_same_logits(model, logits, logits_alone(model, sequences, reader), fixed_experts([model]))

    compare_despite_routing([model], compare)


def require_separate_branches(model: PreTrainedModel) -> None:
    """Raise if information leaks between the branches of a prefix tree.

    In the logits, a leak may be too small to distinguish from rounding. The check therefore uses the gradient, which is
    exactly 0 if there is no leak.
    """
    require_known_layers(model)
    layout = TreeLayout(probe_sequences(model), model.device)
    with routed_attention(model):
        if reads_beyond(model, layout.inputs(), layout.tree.runs[-1].places):
            raise UnsupportedModelError("state leaks between the branches of a prefix tree in the start-up check")


def reads_beyond(model: PreTrainedModel, inputs: dict[str, Any], places: Any) -> bool:
    """Return whether the logits at the indices `places` of one row depend on any token at another index.

    The result is False for a model that does not support a backward pass.
    """
    leaves: list[Tensor] = []

    def as_leaf(_module: Any, _args: Any, output: Tensor) -> Tensor:
        leaves.append(output.detach().requires_grad_())
        return leaves[-1].clone()

    with torch.enable_grad(), model.get_input_embeddings().register_forward_hook(as_leaf):
        logits = model(**inputs).logits[0, places].float()
        try:
            (gradient,) = torch.autograd.grad(logits, leaves[0], torch.randn_like(logits))
        except (RuntimeError, IndexError):  # some quantized layers have no backward pass
            return False
    sizes = gradient.flatten(0, -2).float().norm(dim=-1).cpu().numpy()
    return bool(np.delete(sizes, places).max() > _ROUNDING * sizes.max())


def probe_inputs(model: PreTrainedModel, reader: ImageReader | None, images: int) -> list[Sequence]:
    """Return the text sequences for a start-up check.

    If there is a `reader`, add `images` more sequences that have the same text as each other but different images.
    """
    if reader is None:
        return probe_sequences(model)

    def as_text(ids: Integers) -> Integers:
        return ids - (ids == reader.vision.token)

    texts = [Sequence(as_text(each.prompt), as_text(each.completion)) for each in probe_sequences(model)]
    examples = map(reader.vision.example, range(images))
    return [*texts, *(Sequence(ids, texts[0].completion, images=(span,)) for ids, span in examples)]


def logits_alone(model: PreTrainedModel, sequences: list[Sequence], reader: ImageReader | None) -> Tensor:
    """Return `own_logits` for sequences that may have images."""
    return own_logits(model, sequences, reader.vision if reader else None)
