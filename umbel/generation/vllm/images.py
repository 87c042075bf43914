"""Image inputs for vLLM, which takes placeholder tokens and pixels, and expands each placeholder itself."""

import base64
import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from umbel.tree import shared_length
from umbel.types import Ids, Images


def with_placeholders(ids: Ids, images: Images) -> list[int]:
    """Return the ids as the chat template wrote them, before the image placeholders were expanded."""
    short = list(ids)
    for span in reversed(images):
        short[span.start : span.stop] = span.placeholders.tolist()
    return short


def pil_images(images: Images) -> list[Image.Image]:
    return [Image.fromarray(pixels) for span in images for pixels in span.pixels]


def data_url(image: Image.Image) -> str:
    """Encode an image as a data URL. The format is PNG, because the server must get exactly the same pixels."""
    image.save(file := io.BytesIO(), "PNG", compress_level=1)
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def prompt_mismatch(ours: Ids, theirs: Sequence[int]) -> str | None:
    """Describe how vLLM's prompt ids differ from the trainer's, or return None if they match.

    The description is written to follow the backend's name in an error message.
    """
    if tuple(theirs) == ours:
        return None
    return (
        f"made {len(theirs)} tokens of a prompt with images, and the trainer's processor made {len(ours)}. They differ "
        f"from token {shared_length(np.array(ours), np.array(theirs))} on."
    )
