"""The processor of a model that reads images."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from transformers import AutoProcessor, ProcessorMixin

from umbel.data.images import IMAGE_COLUMNS, has_images
from umbel.data.rows import all_rows, is_stream
from umbel.modeling.probe import summary
from umbel.utils.models import base_model

_PLACES = ("trust_remote_code", "revision", "subfolder", "token", "cache_dir")


def holds_images(datasets: Iterable[Any]) -> bool | None:
    """Each may be None, or a dict of several. The answer is None if only reading a stream would tell."""
    parts = [part for each in datasets for part in (each.values() if isinstance(each, Mapping) else [each])]
    streams = [part for part in parts if part is not None and is_stream(part)]
    if any(name in (getattr(part, "column_names", None) or ()) for part in streams for name in IMAGE_COLUMNS):
        return True
    if any(any(map(has_images, all_rows(part))) for part in parts if part is not None and not is_stream(part)):
        return True
    return None if streams else False


def load_processor(model: nn.Module, name: str | None, options: Mapping[str, Any], is_needed: bool) -> Any:
    """The one stored under `name`, or else with the model. It may need packages that training on text does not."""
    place, fault = {key: options[key] for key in _PLACES if key in options}, "it was built in memory"
    for source in filter(None, dict.fromkeys([name, base_model(model).name_or_path])):
        try:
            processor = AutoProcessor.from_pretrained(source, **place)
        except Exception as error:  # each processor fails in its own way
            fault = f"loading it failed with {summary(error)}"
            continue
        if isinstance(processor, ProcessorMixin):
            return processor
        fault = f"{source!r} has none stored with it"
    if is_needed:
        raise ValueError(
            f"The rows have images, but the model has no processor for them, because {fault}. Pass one as "
            "`processing_class`. Many need the package torchvision."
        )
    return None
