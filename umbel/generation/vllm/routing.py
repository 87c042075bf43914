"""Which of several servers gets a request, so that its prefix cache serves groups and the turns of an episode."""

from collections.abc import Sequence

from umbel.types import Ids, Images, keyed

_MOST_EXTRA_LOAD = 64  # or rows that all have one prompt would all go to one server


class Router:
    """A request follows the longest earlier one that it begins with. New prompts go to each server in turn.

    A start that is only shared, such as a system prompt, does not count: every server will soon have it.

    Args:
        first: The server for the first prompt.
    """

    def __init__(self, first: int) -> None:
        self._turn = first
        self._prompts: dict[bytes, int] = {}
        self._histories: dict[bytes, int] = {}  # each a prompt with its completion, until its next turn comes

    def choose(self, ids: Ids, images: Images, loads: Sequence[int]) -> int:
        """`loads` has the number of unanswered requests at each server."""
        key = keyed(ids, images).tobytes()
        if history := _longest_start(key, self._histories):
            server = self._histories.pop(history)
        elif prompt := _longest_start(key, self._prompts):
            server = self._prompts[prompt]
        else:
            server = self._prompts[key] = self._turn % len(loads)
            self._turn += 1
        if loads[server] > min(loads) + _MOST_EXTRA_LOAD:
            server = self._prompts[key] = loads.index(min(loads))
        return server

    def remember(self, ids: Ids, images: Images, server: int) -> None:
        """`ids` are a prompt and the completion that `server` made for it."""
        self._histories[keyed(ids, images).tobytes()] = server

    def forget(self) -> None:
        self._prompts.clear()
        self._histories.clear()


def _longest_start(key: bytes, known: dict[bytes, int]) -> bytes:
    return max(filter(key.startswith, known), key=len, default=b"")
