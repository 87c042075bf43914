"""Support for training only the language model of a served checkpoint that also has a vision tower."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch import Tensor

from umbel.generation.protocol import EngineError

_FILES = "model*.safetensors"


@dataclass
class ServedCheckpoint:
    name: str
    revision: str | None = None

    def completed(self, trained: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Yield the trained tensors under the checkpoint's names, followed by the checkpoint's other tensors.

        A server needs every tensor when it reloads its weights.
        """
        rest = dict(self._files)
        for name, tensor in trained:
            spellings = (name, f"language_model.{name}", name.replace("model.", "model.language_model.", 1))
            if (stored := next((each for each in spellings if each in rest), None)) is not None:
                del rest[stored]
                yield stored, tensor
            else:
                raise EngineError(
                    f"The served checkpoint {self.name} has no tensor like {name}. Serve the model that you train, or "
                    "load it with `AutoModelForImageTextToText` and pass that."
                )
        for name, path in rest.items():
            with safe_open(path, "pt") as file:
                yield name, file.get_tensor(name)

    @cached_property
    def _files(self) -> dict[str, Path]:
        """The path of the file that holds each tensor."""
        is_local = Path(self.name).is_dir()
        folder = self.name if is_local else snapshot_download(self.name, revision=self.revision, allow_patterns=_FILES)
        files: dict[str, Path] = {}
        for path in sorted(Path(folder).glob(_FILES)):
            with safe_open(path, "pt") as file:
                files |= dict.fromkeys(file.keys(), path)
        return files
