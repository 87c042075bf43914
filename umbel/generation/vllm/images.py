"""Images as vLLM takes them: it is given the placeholders and the pixels, and makes room for each image itself."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from umbel.tree import shared_length
from umbel.types import Ids, Images


def with_placeholders(ids: Ids, images: Images) -> list[int]:
    """The ids as the chat template wrote them."""
    short = list(ids)
    for span in reversed(images):
        short[span.start : span.stop] = span.placeholders.tolist()
    return short


def pictures(images: Images) -> list[Image.Image]:
    return [Image.fromarray(pixels) for span in images for pixels in span.pixels]


def data_url(picture: Image.Image) -> str:
    """As PNG, since the server must get the very pixels."""
    picture.save(file := io.BytesIO(), "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def ids_fault(ours: Ids, theirs: Sequence[int]) -> str | None:
    """How the prompt that vLLM reports differs from the trainer's, in words that follow the engine's name."""
    if tuple(theirs) == ours:
        return None
    return (
        f"made {len(theirs)} tokens of a prompt with images, and the trainer's processor made {len(ours)}. They differ "
        f"from token {shared_length(np.array(ours), np.array(theirs))} on."
    )
