"""Expanding the image placeholders in a tokenized conversation into image tokens."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from umbel.data.chat_text import BREAK
from umbel.data.images import read_image
from umbel.data.template import ChatTemplate
from umbel.modeling.vision import Vision
from umbel.types import Images, ImageSpan, Sample


class Pixels(Sequence[NDArray[np.uint8]]):
    """The images of a span as arrays. After `release`, each access decodes its image again."""

    def __init__(self, images: list[Image.Image], sources: list[Any], read: Callable[[Any], Image.Image]) -> None:
        self._arrays: list[NDArray[np.uint8]] | None = list(map(np.array, images))
        self._sources, self._read = sources, read

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, position: Any) -> Any:
        return np.array(self._read(self._sources[position])) if self._arrays is None else self._arrays[position]

    def tolist(self) -> list[NDArray[np.uint8]]:
        return list(self)

    def release(self) -> None:
        self._arrays = None


def released(samples: list[Sample]) -> list[Sample]:
    """Free the samples' decoded images. Evaluation keeps all its samples, so photos would otherwise exhaust memory."""
    for span in (span for sample in samples for tokens in sample.pairs for span in tokens.images):
        if isinstance(span.pixels, Pixels):
            span.pixels.release()
    return samples


class ImageSpans:
    """A cache that decodes and processes each image of a row or episode once, however many sequences contain it."""

    def __init__(self, template: ChatTemplate, vision: Vision | None, max_pixels: int, index: int) -> None:
        self._template, self._vision, self._index = template, vision, index
        self._read = partial(read_image, index=index, max_pixels=max_pixels)
        self._images: dict[int, tuple[Any, Image.Image]] = {}  # holding the source keeps its `id` from being reused
        self._spans: dict[tuple[Any, ...], ImageSpan] = {}

    def decoded(self, source: Any) -> Image.Image:
        if id(source) not in self._images:
            self._images[id(source)] = source, self._read(source)
        return self._images[id(source)][1]

    def expanded(self, text: str, ids: list[int], sources: Iterator[Any]) -> tuple[list[int], Images]:
        """Expand the image placeholders in `ids`, the encoding of `text`, and return the new ids and image spans.

        The images are the next items of `sources`. The processor gets one message at a time, so that a conversation
        shares its spans with its own prefixes.
        """
        if self._vision is None or not (mark := self._template.image_mark) or mark not in text:
            return ids, ()
        turn_ends = (f"(?={re.escape(stop)})" for stop in self._template.stops)
        expanded: list[int] = []
        spans, done = [], 0
        for part in (each for each in re.split("|".join([BREAK, *turn_ends]), text) if mark in each):
            span = self._span(part, [source for _, source in zip(range(part.count(mark)), sources, strict=False)])
            start = _find(ids, span.placeholders.tolist(), done, self._index)
            expanded += ids[done:start]
            spans.append(replace(span, start=len(expanded)))
            expanded += span.ids.tolist()
            done = start + len(span.placeholders)
        return expanded + ids[done:], tuple(spans)

    def _span(self, text: str, sources: list[Any]) -> ImageSpan:
        assert self._vision
        if (key := (text, *map(id, sources))) not in self._spans:
            pixels = Pixels(list(map(self.decoded, sources)), sources, self._read)
            try:
                self._spans[key] = replace(self._vision.encode(text, pixels)[1], pixels=pixels)
            except (ValueError, IndexError, StopIteration) as error:
                raise ValueError(
                    f"The processor could not read row {self._index}: {error}. Check the size of its images."
                ) from error
        return self._spans[key]


def _find(ids: list[int], part: list[int], start: int, index: int) -> int:
    for position in range(start, len(ids)):
        if ids[position] == part[0] and ids[position : position + len(part)] == part:
            return position
    raise ValueError(f"The processor and the tokenizer disagree on the text around an image of row {index}.")
