"""Ending a command on a user's mistake with its message alone."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from umbel.generation import EngineError
from umbel.report.text import visible
from umbel.utils.secrets import mask_secrets

_MISTAKES = (EngineError, ImportError, NotImplementedError, OSError, TypeError, ValueError)


@contextmanager
def exiting_on_mistakes(is_fault: Callable[[Exception], bool] = lambda _: False) -> Iterator[None]:
    """An error keeps its traceback if it `is_fault` in code, or if `UMBEL_TRACEBACK` is set."""
    try:
        yield
    except _MISTAKES as error:
        if is_fault(error) or os.environ.get("UMBEL_TRACEBACK"):
            raise
        sys.exit(visible(mask_secrets("\n".join([f"Error: {error}", *getattr(error, "__notes__", [])]))))
