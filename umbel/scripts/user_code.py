"""Resolving references to user code, written as `file.py:name` or `module.name` with optional `(arguments)`."""

import ast
import functools
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from umbel.config.options import hint
from umbel.rewards.worker_process import FILE_MODULE_PREFIX
from umbel.utils.secrets import remember_secrets

_NAME = re.compile(
    r"(?:(?P<file>.+?\.py):|(?P<module>\w+(?:\.\w+)*)[.:])?(?P<name>\w+)(?P<arguments>\(.*\))?", re.DOTALL
)


class Reference(NamedTuple):
    """A parsed reference to an object in user code.

    Attributes:
        kind: The word for the object in error messages, such as "reward".
        name: The object's name, or an empty string if `text` is not a valid reference.
    """

    text: str
    kind: str
    file: str | None = None
    module: str | None = None
    name: str = ""
    arguments: str | None = None

    @classmethod
    def parse(cls, text: str, kind: str) -> "Reference":
        found = _NAME.fullmatch(text.strip())  # A block of YAML ends with a line break.
        return cls(text, kind, **found.groupdict()) if found else cls(text, kind)

    @property
    def is_code(self) -> bool:
        return bool(self.file or (self.module and self.name != "py" and not Path(self.text).is_dir()))

    def load(self) -> Any:
        """Return the named object, or the result of calling it if the reference has arguments."""
        return self.bound(self.find())() if self.arguments else self.find()

    def find(self) -> Any:
        if not self.is_code:
            raise ValueError(f"The {self.kind} {self.text!r} is not known. Give `file.py:name` or `module.name`.")
        names = self._file_names(Path(self.file)) if self.file else self._module_names(str(self.module))
        if self.name not in names:
            remedy = hint(self.name, names) or " Define it at the top level."
            raise ValueError(f"{self.file or self.module} has no {self.kind} {self.name!r}.{remedy}")
        return names[self.name]

    def bound(self, function: Any) -> Callable[[], Any]:
        """Return `function` with the reference's arguments bound to it."""
        if not callable(function):
            raise TypeError(f"The {self.kind} {self.text!r} has arguments, but names no function. Remove them.")
        try:
            call: Any = ast.parse(f"function{self.arguments or '()'}", mode="eval").body
            values = [ast.literal_eval(value) for value in call.args]
            keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
            remember_secrets(inspect.signature(function).bind(*values, **keywords).arguments)
        except (AttributeError, SyntaxError, TypeError, ValueError) as error:
            raise ValueError(
                f"The arguments of the {self.kind} {self.text!r} do not fit: {error}. Write plain values for "
                f"({', '.join(inspect.signature(function).parameters)}), in parentheses after the name and all in "
                "quotes."
            ) from error
        return functools.partial(function, *values, **keywords)

    def _module_names(self, module: str) -> dict[str, Any]:
        """Import a module and return its names. As with `python -m`, the current folder is searched too."""
        sys.path.append(str(Path.cwd()))
        try:
            return vars(importlib.import_module(module))
        except ImportError as error:
            raise ImportError(f"The {self.kind} {self.text!r} cannot be imported from {Path.cwd()}: {error}") from error

    def _file_names(self, path: Path) -> dict[str, Any]:
        if not path.is_file():
            raise FileNotFoundError(
                f"There is no {self.kind} file {path}. Give its path from {Path.cwd()}, or in full."
            )
        try:
            return _run_file(path := path.resolve())
        except Exception as error:
            lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
            where = f", line {lines[-1]}," if lines else ""
            raise ImportError(f"The {self.kind} file {path}{where} raised {type(error).__name__}: {error}") from error


@functools.cache
def _run_file(path: Path) -> dict[str, Any]:
    """Execute a file once and return its names, so that all references to the file share its state.

    The file can import the files in its folder, and they can import it.
    """
    sys.path.append(str(path.parent))
    if _is_importable(path):
        return vars(importlib.import_module(path.stem))
    spec: Any = importlib.util.spec_from_file_location(FILE_MODULE_PREFIX + path.stem, path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


def _is_importable(path: Path) -> bool:
    """Return whether importing the file's stem would load this file, and not another module of that name."""
    with suppress(ValueError):  # a module of that name has no spec
        spec = importlib.util.find_spec(path.stem) if path.stem.isidentifier() else None
        return bool(spec and spec.origin and Path(spec.origin).resolve() == path)
    return False
