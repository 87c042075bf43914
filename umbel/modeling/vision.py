"""A model's processor: from text and images to ids, and later from an `ImageSpan` to the model's inputs."""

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
from transformers import ProcessorMixin

from umbel.tree import shared_length
from umbel.types import ImageSpan

_CACHE_BYTES = 2**31
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class Vision:
    """Samples carry an image's plain pixels, which are small. The processor's tensors are kept only for the latest.

    Args:
        token: The id at which the model puts an image's features.
        bars_token: Whether that id is left out of every distribution, in sampling and in scoring alike.
        fills_passes: Whether every pass must reach the vision tower, because ranks run it together.
    """

    def __init__(
        self, processor: ProcessorMixin, token: int, bars_token: bool = True, fills_passes: bool = False
    ) -> None:
        self.processor, self.token, self.fills_passes = processor, token, fills_passes
        self.barred = token if bars_token else None
        self._token_types: list[str] = []
        self._cache: OrderedDict[int, dict[str, Tensor]] = OrderedDict()
        self._lock = threading.Lock()

    def encode(self, text: str, pixels: Sequence[NDArray[np.uint8]]) -> tuple[list[int], ImageSpan]:
        """`text` is what the chat template wrote, with a placeholder for each image."""
        short = np.array(self.processor.tokenizer(text, add_special_tokens=False)["input_ids"])
        ids, tensors = self._process(text, pixels)
        if not len(places := np.flatnonzero(ids == self.token)):
            raise ValueError("the chat template writes no placeholder for an image")
        start = min(shared_length(ids, short), int(places[0]))
        after = min(shared_length(ids[::-1], short[::-1]), len(ids) - 1 - int(places[-1]))
        digest = hashlib.blake2b(ids[start : len(ids) - after].tobytes(), digest_size=8)
        for each in pixels:
            digest.update(repr(each.shape).encode() + each.tobytes())
        key = -1 - (int.from_bytes(digest.digest()) >> 2)
        self._keep(key, tensors)
        placeholders = short[start : len(short) - after]
        return ids.tolist(), ImageSpan(start, len(ids) - after, key, self.token, placeholders, tuple(pixels))

    def inputs(self, spans: Sequence[ImageSpan], input_ids: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
        """The further keywords of a forward pass over `input_ids`, in which `spans` stand in this order."""
        if not spans:
            return {}
        parts = list(map(self.tensors, spans))
        joined = {name: _joined([part[name] for part in parts]).to(input_ids.device) for name in parts[0]}
        types = dict.fromkeys(self._token_types, (input_ids == self.token).long())
        return {name: each.to(dtype) if each.is_floating_point() else each for name, each in joined.items()} | types

    def tensors(self, span: ImageSpan) -> dict[str, Tensor]:
        if (tensors := self._cache.get(span.key)) is None:
            _, tensors = self._process(self.processor.tokenizer.decode(span.placeholders.tolist()), span.pixels)
        self._keep(span.key, tensors)
        return tensors

    def example(self, seed: int) -> tuple[list[int], ImageSpan]:
        """A prompt with an image of noise. It is wide, so that a processor cuts it into few tiles."""
        messages = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}]
        text = self.processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        blocks = np.random.default_rng(seed).integers(256, size=(4, 16, 3), dtype=np.uint8)
        return self.encode(text, [blocks.repeat(16, 0).repeat(16, 1)])

    def _process(self, text: str, pixels: Sequence[NDArray[np.uint8]]) -> tuple[NDArray[Any], dict[str, Tensor]]:
        images = list(map(Image.fromarray, pixels))
        output = dict(self.processor(text=[text], images=[images], add_special_tokens=False, return_tensors="pt"))
        ids = output.pop("input_ids")
        output.pop("attention_mask", None)
        types = {name: output.pop(name) for name in _TOKEN_TYPES if name in output}
        is_image = (ids == self.token).long()
        if "cross_attention_mask" in output or not all(torch.equal(each.long(), is_image) for each in types.values()):
            raise NotImplementedError("Umbel takes images only for models that read them as tokens of the prompt.")
        self._token_types = list(types)
        return ids[0].numpy(), {name: each for name, each in output.items() if isinstance(each, Tensor)}

    def _keep(self, key: int, tensors: dict[str, Tensor]) -> None:
        with self._lock:
            self._cache[key] = tensors
            self._cache.move_to_end(key)
            while sum(each.nbytes for held in self._cache.values() for each in held.values()) > _CACHE_BYTES:
                self._cache.popitem(last=False)


def _joined(tensors: list[Tensor]) -> Tensor:
    """Along the first axis. Processors pad the others with zeros, as for images with fewer tiles."""
    shape = np.max([each.shape for each in tensors], axis=0)
    gaps = [[size for gap in (shape - each.shape)[:0:-1] for size in (0, int(gap))] for each in tensors]
    return torch.cat([F.pad(each, gap) for each, gap in zip(tensors, gaps, strict=True)])
