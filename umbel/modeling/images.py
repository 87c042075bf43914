"""How one model reads the images in a row of many sequences."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from umbel import types
from umbel.kernels.attention import AttentionOptions
from umbel.modeling.probe import attention_named, probe_pairs
from umbel.modeling.traits import declared_window
from umbel.modeling.vision import Vision, image_token
from umbel.tree import Integers
from umbel.types import Images, ImageSpan
from umbel.utils.tensors import index_tensor

_MOST_POSITIONS = 4096  # prompts for which they are kept


class ImageReader:
    """Call `read_masks` before a pass on a prefix tree.

    Attributes:
        two_way: Has True if an image sees itself whole in layers with a window, and False if it does in the others.
    """

    def __init__(self, model: PreTrainedModel, vision: Vision) -> None:
        if image_token(model) != vision.token:
            raise ValueError(
                f"The rows have images, but {type(model).__name__} does not read them as the processor gives them. "
                "Choose a reference or a teacher from the trained model's family."
            )
        self.vision, self._model = vision, model
        self._rope_index = getattr(model.base_model, "get_rope_index", None)
        self._positions: dict[Images, Integers] = {}
        self.two_way: set[bool] = set()

    def inputs(self, spans: Sequence[ImageSpan], input_ids: Tensor) -> dict[str, Tensor]:
        return self.vision.inputs(spans, input_ids, self._model.get_input_embeddings().weight.dtype)

    def ids(self, keys: Any) -> Integers:
        return np.where(np.less(keys, 0), self.vision.token, keys)

    def positions(self, keys: Any, images: Images) -> Integers:
        """`[axes, tokens]` for one sequence. Qwen's images have three axes, and text goes on from the largest."""
        if not images or self._rope_index is None:
            return np.arange(len(keys))[None]
        if (known := self._positions.get(images)) is None:
            if len(self._positions) >= _MOST_POSITIONS:
                self._positions.clear()
            known = self._positions[images] = self._own_positions(keys[: images[-1].stop], images)
        return np.concatenate([known[:, :-1], known[:, -1:] + np.arange(len(keys) - images[-1].stop)], axis=1)

    def options(self, options: AttentionOptions) -> AttentionOptions:
        """A layer's, in a pass that has images."""
        return replace(options, two_way=True) if bool(options.window) in self.two_way else options

    @cached_property
    def filler(self) -> types.Sequence:
        ids, span = self.vision.example(0)
        return types.Sequence(ids, [], images=(span,))

    def read_masks(self, model: PreTrainedModel) -> None:
        """A probe. The model makes its masks from the tokens' types, so it needs no pixels for this."""

        def look(layer: nn.Module, _args: Any, keywords: dict[str, Any]) -> None:
            mask = keywords.get("attention_mask")
            if isinstance(mask, Tensor) and mask.dim() == 4 and mask[0, 0, 1, 2] == 0:
                self.two_way.add(bool(declared_window(layer)))

        input_ids = torch.tensor([probe_pairs(model)[0].prompt[:4].tolist()], device=model.device)
        if not (kinds := dict.fromkeys(self.vision.token_types, input_ids.new_tensor([[0, 1, 1, 0]]))):
            return
        with attention_named(model, "eager"), ExitStack() as hooks:
            for layer in model.get_decoder().modules():
                if hasattr(layer, "layer_idx") and hasattr(layer, "scaling"):
                    hooks.enter_context(layer.register_forward_pre_hook(look, with_kwargs=True))
            model(input_ids=input_ids, use_cache=False, **kinds)

    def _own_positions(self, keys: Any, images: Images) -> Integers:
        """With one token of text after the last image."""
        assert self._rope_index
        input_ids = torch.from_numpy(np.append(self.ids(keys), 0))[None]
        wanted = inspect.signature(self._rope_index).parameters
        inputs = {name: each for name, each in self.inputs(images, input_ids).items() if name in wanted}
        return self._rope_index(input_ids, **inputs)[0][:, 0].numpy()


def position_ids(positions: Integers, device: torch.device) -> Tensor:
    """`[axes, tokens]`, as a model takes them for one row."""
    return index_tensor(positions[:, None] if len(positions) > 1 else positions, device)


def require_reader(reader: ImageReader | None) -> ImageReader:
    if reader is None:
        raise ValueError("A prompt has images, but there is no processor for them. Pass one as `processing_class`.")
    return reader
