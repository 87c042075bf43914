"""Deciding whether a run needs the model's image processor, loading the processor, and saving it with the model."""

import shutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
from transformers import AutoProcessor, PreTrainedTokenizerBase, ProcessorMixin
from transformers.utils import cached_file

from umbel.data.images import IMAGE_COLUMNS, has_images
from umbel.data.rows import all_rows, is_stream
from umbel.modeling.probe import summary
from umbel.utils.models import hub_options_in

_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def holds_images(given: Iterable[Any]) -> bool | None:
    """Return whether any row has an image, or None if only reading a stream would tell.

    Each item of `given` is a dataset, a dict of datasets, or None.
    """
    parts = [part for each in given for part in (each.values() if isinstance(each, Mapping) else [each])]
    streams = [part for part in parts if part is not None and is_stream(part)]
    if any(any(map(has_images, all_rows(part))) for part in parts if part is not None and not is_stream(part)):
        return True
    # Other kinds of stream may not restart from their first row, so they are not read.
    firsts: Any = (next(all_rows(part), {}) for part in streams if isinstance(part, datasets.IterableDataset))
    if any(has_images(row) or row.keys() & IMAGE_COLUMNS for row in firsts):
        return True
    return None if streams else False


@dataclass(frozen=True)
class StoredProcessor:
    """The processor that was stored with a model. It may fail to load, since it can need packages that text does not.

    Attributes:
        fault: The reason why `processor` is None, if it is. Saving then copies its `files` unchanged.
        tokenizer_template: The chat template that the tokenizer had when the processor was loaded.
    """

    processor: Any = None
    fault: str = "it was built in memory"
    files: tuple[str, ...] = ()
    tokenizer_template: Any = None

    @classmethod
    def load(
        cls, names: Iterable[str | None], tokenizer: PreTrainedTokenizerBase, options: Mapping[str, Any]
    ) -> "StoredProcessor":
        """Load the processor from the first of `names` that has one.

        The processor takes over `tokenizer`, and any chat template that the user has set on the tokenizer.
        """
        hub_options, stored = hub_options_in(options), cls()
        for name in filter(None, dict.fromkeys(names)):
            try:
                processor = AutoProcessor.from_pretrained(
                    name, trust_remote_code=options["trust_remote_code"], **hub_options
                )
            except Exception as error:  # Each processor raises its own kinds of error.
                stored = cls(
                    None, f"loading it failed with {summary(error)}", stored.files or _files(name, hub_options)
                )
                continue
            if isinstance(processor, ProcessorMixin):
                if tokenizer.chat_template != processor.tokenizer.chat_template or not processor.chat_template:
                    processor.chat_template = tokenizer.chat_template or processor.chat_template
                processor.tokenizer = tokenizer
                return cls(processor, tokenizer_template=tokenizer.chat_template)
            stored = cls(None, f"{name!r} has none stored with it", stored.files)
        return stored

    def require(self) -> None:
        if self.processor is None:
            raise ValueError(
                f"The rows have images, but the model has no processor for them, because {self.fault}. Pass one as "
                "`processing_class`. Many need the package torchvision."
            )

    def save_pretrained(self, folder: Path) -> None:
        """Save the processor.

        A folder holds only one chat template. It gets the processor's, unless the tokenizer's has changed since
        loading.
        """
        if self.processor is not None:
            self.processor.save_pretrained(folder)
            if self.processor.tokenizer.chat_template != self.tokenizer_template:
                self.processor.tokenizer.save_pretrained(folder)
        for file in map(Path, self.files):
            shutil.copyfile(file, folder / file.name)


def _files(name: str, hub_options: Mapping[str, Any]) -> tuple[str, ...]:
    found = []
    for file in _FILES:
        try:
            found.append(cached_file(name, file, **hub_options))
        except OSError:
            continue
    return tuple(filter(None, found))
