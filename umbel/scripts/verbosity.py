"""Silencing a script's log messages and warnings."""

import logging


def init_zero_verbose() -> None:
    """Hide warnings, and the log messages below the level `ERROR` from loggers that have no level of their own.

    This also hides Umbel's warnings about a run, such as those about options that have no effect.
    """
    logging.basicConfig()
    logging.getLogger().setLevel(logging.ERROR)
    logging.captureWarnings(True)
