"""A wrapper around a model's processor, which turns text and images into ids, and an `ImageSpan` into model inputs."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from transformers import PreTrainedModel, ProcessorMixin

from umbel.tree import shared_length
from umbel.types import Images, ImageSpan, keyed

_CACHE_BYTES = 2**31
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class Vision:
    """A processor with an LRU cache of its image tensors.

    Samples carry only the raw pixels of their images, because the processor's tensors are often larger.

    Args:
        token: The image token id, at which the model inserts an image's features.
        bars_token: Whether the image token gets a probability of 0, both in sampling and in scoring.
    """

    def __init__(self, processor: ProcessorMixin, token: int, bars_token: bool = True) -> None:
        self.processor, self.token = processor, token
        self.barred = token if bars_token else None
        self._token_types: list[str] | None = None
        self._examples: dict[int, tuple[list[int], ImageSpan]] = {}
        self._cache: OrderedDict[int, dict[str, Tensor]] = OrderedDict()
        self._lock = threading.Lock()

    @property
    def token_types(self) -> list[str]:
        """The names of the processor's outputs that mark which tokens belong to an image."""
        if self._token_types is None:
            self.example(0)
        return self._token_types or []

    def encode(self, text: str, pixels: Sequence[NDArray[np.uint8]]) -> tuple[list[int], ImageSpan]:
        """Return the token ids and the image span for a rendered chat template with one placeholder per image."""
        short = np.array(templated_ids(self.processor.tokenizer, text))
        ids, tensors = self._process(text, pixels)
        if not len(places := np.flatnonzero(ids == self.token)):
            raise ValueError("the chat template writes no placeholder for an image")
        start = min(shared_length(ids, short), int(places[0]))
        after = min(shared_length(ids[::-1], short[::-1]), len(ids) - 1 - int(places[-1]))
        own = ids[start : len(ids) - after].astype(np.int32)
        digest = hashlib.blake2b(own.tobytes(), digest_size=8)
        for each in pixels:
            digest.update(repr(each.shape).encode() + each.tobytes())
        key = -1 - (int.from_bytes(digest.digest()) >> 2)
        self._keep(key, tensors)
        placeholders = short[start : len(short) - after]
        return ids.tolist(), ImageSpan(start, key, self.token, own, placeholders, tuple(pixels))

    def inputs(self, spans: Sequence[ImageSpan], input_ids: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
        """Return the image keyword arguments for a forward pass over `input_ids`, which contains `spans` in order."""
        if not spans:
            return {}
        parts = list(map(self.tensors, spans))
        joined = {name: _joined([part[name] for part in parts]).to(input_ids.device) for name in parts[0]}
        types = dict.fromkeys(self.token_types, (input_ids == self.token).long())
        return {name: each.to(dtype) if each.is_floating_point() else each for name, each in joined.items()} | types

    def tensors(self, span: ImageSpan) -> dict[str, Tensor]:
        if (tensors := self._cache.get(span.key)) is None:
            _, tensors = self._process(self.processor.tokenizer.decode(span.placeholders.tolist()), span.pixels)
        self._keep(span.key, tensors)
        return tensors

    def example(self, seed: int) -> tuple[list[int], ImageSpan]:
        """Return a prompt with a random image. The image is wide, so that a processor splits it into few tiles."""
        if seed in self._examples:
            return self._examples[seed]
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}]
        text = self.processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        blocks = np.random.default_rng(seed).integers(256, size=(4, 16, 3), dtype=np.uint8)
        return self._examples.setdefault(seed, self.encode(text, [blocks.repeat(16, 0).repeat(16, 1)]))

    def _process(self, text: str, pixels: Sequence[NDArray[np.uint8]]) -> tuple[NDArray[Any], dict[str, Tensor]]:
        images = list(map(Image.fromarray, pixels))
        special = _lacks_bos(self.processor.tokenizer, text)
        output = dict(self.processor(text=[text], images=[images], add_special_tokens=special, return_tensors="pt"))
        ids = output.pop("input_ids")
        output.pop("attention_mask", None)
        types = {name: output.pop(name) for name in _TOKEN_TYPES if name in output}
        is_image = (ids == self.token).long()
        if "cross_attention_mask" in output or not all(torch.equal(each.long(), is_image) for each in types.values()):
            raise NotImplementedError("Umbel supports images only in models that embed them as tokens of the prompt.")
        self._token_types = list(types)
        return ids[0].numpy(), {name: each for name, each in output.items() if isinstance(each, Tensor)}

    def _keep(self, key: int, tensors: dict[str, Tensor]) -> None:
        with self._lock:
            self._cache[key] = tensors
            self._cache.move_to_end(key)
            while sum(each.nbytes for held in self._cache.values() for each in held.values()) > _CACHE_BYTES:
                self._cache.popitem(last=False)


def image_token(model: PreTrainedModel) -> int | None:
    """Return the model's image token id, or None if the model does not take images."""
    config = model.config
    return getattr(config, "image_token_id", None) if config.get_text_config() is not config else None


def templated_ids(tokenizer: Any, text: str) -> list[int]:
    """Tokenize a rendered chat template as a processor does, adding special tokens unless the text starts with BOS."""
    return tokenizer(text, add_special_tokens=_lacks_bos(tokenizer, text), verbose=False)["input_ids"]


def _lacks_bos(tokenizer: Any, text: str) -> bool:
    return not (tokenizer.bos_token and text.startswith(tokenizer.bos_token))


def images_fault(ids: NDArray[Any], images: Images, token: int | None = None) -> str | None:
    """Describe how `ids`, which a user may have edited, disagree with `images`, or return None if they agree.

    The description is a predicate, to be placed after the name of the prompt or sample.
    """
    for span in images:
        if ids[-1] == span.token or not np.array_equal(ids[span.start : span.stop], span.ids):
            return "no longer has its images in their place, with text after them. Change only the ids that follow."
    if token is not None and (keyed(ids, images) == token).any():
        return "has the token that stands for an image where there is none. Give its `images` too, or remove it."
    return None


def _joined(tensors: list[Tensor]) -> Tensor:
    """Concatenate along the first dimension, and zero-pad the others, as processors do for images with fewer tiles."""
    shape = np.max([each.shape for each in tensors], axis=0)
    gaps = [[size for gap in (shape - each.shape)[:0:-1] for size in (0, int(gap))] for each in tensors]
    return torch.cat([F.pad(each, gap) for each, gap in zip(tensors, gaps, strict=True)])
