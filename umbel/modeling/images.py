"""A model's image inputs and position ids for a row that holds many sequences."""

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
from umbel.modeling.probe import attention_named, probe_sequences
from umbel.modeling.traits import declared_window
from umbel.modeling.vision import Vision, image_token
from umbel.tree import Integers
from umbel.types import Images, ImageSpan
from umbel.utils.tensors import index_tensor

_MAX_CACHED_PROMPTS = 4096  # the number of prompts whose position ids are cached


class ImageReader:
    """The adapter that builds one model's image inputs. Call `read_masks` before a forward pass on a prefix tree.

    Attributes:
        two_way: The kinds of layer that attend bidirectionally within an image. The set contains True if sliding window
            layers do, and False if the other layers do.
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
        """Convert `keys` back to token ids, by replacing each image key with the image token."""
        return np.where(np.less(keys, 0), self.vision.token, keys)

    def positions(self, keys: Any, images: Images) -> Integers:
        """Return the position ids of one sequence, with shape `[axes, tokens]`.

        Qwen's images have positions on three axes, and the text after an image continues from the largest position.
        """
        if not images or self._rope_index is None:
            return np.arange(len(keys))[None]
        if (known := self._positions.get(images)) is None:
            if len(self._positions) >= _MAX_CACHED_PROMPTS:
                self._positions.clear()
            known = self._positions[images] = self._own_positions(keys[: images[-1].stop], images)
        return np.concatenate([known[:, :-1], known[:, -1:] + np.arange(len(keys) - images[-1].stop)], axis=1)

    def options(self, options: AttentionOptions) -> AttentionOptions:
        """Return a layer's attention options for a forward pass that has images."""
        return replace(options, two_way=True) if bool(options.window) in self.two_way else options

    @cached_property
    def filler(self) -> types.Sequence:
        ids, span = self.vision.example(0)
        return types.Sequence(ids, [], images=(span,))

    def read_masks(self, model: PreTrainedModel) -> None:
        """Fill `two_way` by inspecting the model's own attention masks in a short forward pass.

        The model builds its masks from the token types, so this pass needs no pixels.
        """

        def look(layer: nn.Module, _args: Any, keywords: dict[str, Any]) -> None:
            mask = keywords.get("attention_mask")
            if isinstance(mask, Tensor) and mask.dim() == 4 and mask[0, 0, 1, 2] == 0:
                self.two_way.add(bool(declared_window(layer)))

        input_ids = torch.tensor([probe_sequences(model)[0].prompt[:4].tolist()], device=model.device)
        if not (kinds := dict.fromkeys(self.vision.token_types, input_ids.new_tensor([[0, 1, 1, 0]]))):
            return
        with attention_named(model, "eager"), ExitStack() as hooks:
            for layer in model.get_decoder().modules():
                if hasattr(layer, "layer_idx") and hasattr(layer, "scaling"):
                    hooks.enter_context(layer.register_forward_pre_hook(look, with_kwargs=True))
            model(input_ids=input_ids, use_cache=False, **kinds)

    def _own_positions(self, keys: Any, images: Images) -> Integers:
        """Return the model's own position ids for `keys`, with one text token appended after the last image."""
        assert self._rope_index
        input_ids = torch.from_numpy(np.append(self.ids(keys), 0))[None]
        wanted = inspect.signature(self._rope_index).parameters
        inputs = {name: each for name, each in self.inputs(images, input_ids).items() if name in wanted}
        return self._rope_index(input_ids, **inputs)[0][:, 0].numpy()


def position_ids(positions: Integers, device: torch.device) -> Tensor:
    """Convert `[axes, tokens]` positions to the `position_ids` tensor that a model expects for a batch of one row."""
    return index_tensor(positions[:, None] if len(positions) > 1 else positions, device)


def require_reader(reader: ImageReader | None) -> ImageReader:
    if reader is None:
        raise ValueError("A prompt has images, but there is no processor for them. Pass one as `processing_class`.")
    return reader
