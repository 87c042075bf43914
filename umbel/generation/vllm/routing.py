"""Prefix-aware routing, which sends a group's samples and an episode's turns to the server that has them cached."""

from collections.abc import Sequence

from umbel.types import Ids, Images, keyed

_MAX_EXTRA_LOAD = 64  # without a limit, requests that all have the same prompt would all go to one server


class Router:
    """A router that sends a request to the same server as the longest earlier request that is a prefix of it.

    New prompts are assigned round-robin. A partial match, such as a common system prompt, does not count, because every
    server will soon have it cached.

    Args:
        first: The index of the server that gets the first prompt.
    """

    def __init__(self, first: int) -> None:
        self._turn = first
        self._prompts: dict[bytes, int] = {}
        self._histories: dict[bytes, int] = {}  # prompts with their completions, each kept until its next turn

    def choose(self, ids: Ids, images: Images, loads: Sequence[int]) -> int:
        """Return the index of the server for a request, given the number of unanswered requests at each server."""
        key = keyed(ids, images).tobytes()
        if history := _longest_prefix(key, self._histories):
            server = self._histories.pop(history)
        elif prompt := _longest_prefix(key, self._prompts):
            server = self._prompts[prompt]
        else:
            server = self._prompts[key] = self._turn % len(loads)
            self._turn += 1
        if loads[server] > min(loads) + _MAX_EXTRA_LOAD:
            server = self._prompts[key] = loads.index(min(loads))
        return server

    def remember(self, ids: Ids, images: Images, server: int) -> None:
        """Record that `server` has cached `ids`, which are a prompt followed by its completion."""
        self._histories[keyed(ids, images).tobytes()] = server

    def forget(self) -> None:
        self._prompts.clear()
        self._histories.clear()


def _longest_prefix(key: bytes, known: dict[bytes, int]) -> bytes:
    return max(filter(key.startswith, known), key=len, default=b"")
