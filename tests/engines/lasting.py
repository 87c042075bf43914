"""A stream that stays open across weight syncs, as it does in a trainer with `max_staleness`."""

import threading
import time
from contextlib import contextmanager, suppress

from umbel import EngineError
from umbel.generation.vllm.client import run_in_background


@contextmanager
def lasting(backend, sampling):
    """Open a stream at version 0, with a thread that steps it continuously."""
    backend.sync()
    with backend.stream(sampling) as stream:

        def keep_stepping():
            with suppress(EngineError):
                while not stream.is_closed:
                    stream.step() or time.sleep(0.01)

        stream.resume(0)
        threading.Thread(target=keep_stepping, daemon=True).start()
        yield stream


def tokens_generated(client):
    return run_in_background(client._count_tokens()).result()


def wait_for_tokens(server, count):
    goal, deadline = tokens_generated(server.client) + count, time.monotonic() + 60
    while (tokens_generated(server.client) or 0) < goal:
        assert time.monotonic() < deadline


def by_version(scores, versions):
    """`scores` has each version's log-probabilities of all the tokens."""
    return [float(scores[version][place]) for place, version in enumerate(versions)]
