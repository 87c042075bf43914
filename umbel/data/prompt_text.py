"""Decoding a prompt for the logs."""

from collections.abc import Callable

from transformers import PreTrainedTokenizerBase

from umbel.types import ImageSpan, Prompt

_IMAGE = "[image]"


def prompt_for_logs(tokenizer: PreTrainedTokenizerBase, prompt: Prompt) -> str:
    """Decode a prompt without special tokens, and with one `[image]` marker in place of each image's tokens."""

    def decode(ids: list[int]) -> str:
        return tokenizer.decode(ids, skip_special_tokens=True)

    ids, text, done = prompt.id_array.tolist(), "", 0
    for span in prompt.images:
        text += decode(ids[done : span.start]) + _marked(span, decode)
        done = span.stop
    return text + decode(ids[done:])


def _marked(span: ImageSpan, decode: Callable[[list[int]], str]) -> str:
    """Decode an image span, replacing each image's placeholder token with a marker.

    The placeholder is the image token, or another special token as in Gemma 3.
    """
    ids, count = span.placeholders.tolist(), len(span.pixels)
    specials = (token for token in dict.fromkeys(ids) if ids.count(token) == count and not decode([token]))
    mark = span.token if ids.count(span.token) == count else next(specials, None)
    if mark is None:
        return _IMAGE * count + decode(ids)
    positions = [position for position, token in enumerate(ids) if token == mark]
    return _IMAGE.join(decode(ids[a + 1 : b]) for a, b in zip([-1, *positions], [*positions, len(ids)], strict=True))
