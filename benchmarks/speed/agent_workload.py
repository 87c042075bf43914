"""The conversations and the tool of the agent workloads. Both libraries get exactly the same ones."""

import asyncio
import random
import threading
import time

TURNS = 5  # the last turn's call is not run
MOST_TOKENS = 400  # the token limit of an episode, which is far more than an episode needs
# With this filter, the trained model varies only the digits of a call, so all turns have the same length.
SAMPLING = {"min_p": 0.3}
GOODS = ["apples", "pencils", "stickers", "books", "shells", "candles", "ropes", "lamps"]

# SmolLM2's chat template, extended with tools, tool calls and tool results.
CHAT_TEMPLATE = (
    "{% if tools %}{{ '<|im_start|>system\nTools:' }}"
    "{% for t in tools %}{{ '\n' + t.function.name + ': ' + t.function.description }}{% endfor %}"
    "{{ '<|im_end|>\n' }}{% endif %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + (m.content or '') }}"
    "{% for c in m.tool_calls or [] %}{{ 'Call ' + c.function.name + '(' }}{{ c.function.arguments | tojson }})"
    "{% endfor %}{{ '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "content": {"close": "<|im_end|>"},
        "tool_calls": {
            "open_pattern": r"Call (?P<name>\w+)\(",
            "close": ")",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}


def question(draw: random.Random) -> list[dict]:
    text = f"Some of our {draw.choice(GOODS)} have gone missing. Search the shelves one at a time until you find them."
    return [{"role": "user", "content": text}]


def contents(shelf: str) -> str:
    """Return the tool's result. Each digit is one token, so all results have the same length."""
    return f"Shelf {shelf} holds {random.Random(shelf).randint(10, 99)} boxes, and all of them are empty."


class Store:
    """The provider of the search tool. The n-th search takes the same time under either library.

    Attributes:
        is_warming_up: If True, a search takes no time, and its result is so long that the episode ends at the first
            call.
    """

    def __init__(self, most_seconds: float):
        self.is_warming_up, self.seconds = True, []
        self._most_seconds, self._draw, self._lock = most_seconds, random.Random(0), threading.Lock()

    def tool(self, kind: str = "plain"):
        def search(shelf: str) -> str:
            """Says what lies on a shelf, given its number of three digits.

            Args:
                shelf: Its number.
            """
            time.sleep(self._next_seconds())
            return self._result(shelf)

        async def awaited(shelf: str) -> str:
            await asyncio.sleep(self._next_seconds())
            return self._result(shelf)

        awaited.__name__, awaited.__doc__ = search.__name__, search.__doc__
        return {"plain": search, "async": awaited}[kind]

    def _next_seconds(self) -> float:
        if self.is_warming_up:
            return 0.0
        with self._lock:
            self.seconds.append(self._draw.uniform(0, self._most_seconds))
            return self.seconds[-1]

    def _result(self, shelf: str) -> str:
        return "0" * MOST_TOKENS if self.is_warming_up else contents(shelf)
