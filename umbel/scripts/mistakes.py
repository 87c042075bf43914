"""Exiting a command on a user error with only the error message."""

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
    """Exit with only the message of a user error.

    The traceback is kept if `is_fault(error)` indicates a bug in code, or if `UMBEL_TRACEBACK` is set.
    """
    try:
        yield
    except _MISTAKES as error:
        if is_fault(error) or os.environ.get("UMBEL_TRACEBACK"):
            raise
        sys.exit(visible(mask_secrets("\n".join([f"Error: {error}", *getattr(error, "__notes__", [])]))))
