"""Conversion of a harness's requests to the turns of an episode.

A harness sends the whole history as text in each request. Where possible, a turn continues from the token ids of the
previous turn instead of tokenizing that text again.
"""

import base64
import time
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from umbel.data.images import read_image
from umbel.episodes.apis.base import ChatAnswer, ChatRequest, ImageReader, RequestError
from umbel.episodes.chat import Context
from umbel.episodes.episode import Episode
from umbel.transcript import Message
from umbel.types import Completion

_EMPTY_CONTEXT = Context([], 0, {}, np.empty(0, np.int32))


class _Known(NamedTuple):
    """An answered history: its message keys as the harness will send them back, and the policy's context for it."""

    keys: list[Any]
    tools: list[dict[str, Any]]
    context: Context | None


@dataclass
class _Asked:
    """A request's history, and whether the harness has received a reply to it."""

    keys: list[Any]
    tools: list[dict[str, Any]]
    context: Context | None
    is_answered: bool = False


class Dialogue:
    """The conversation between one run of a harness and the policy.

    A request that extends an earlier request and its reply continues that sequence. Any other request starts a new
    sequence.

    Args:
        on_ignored: A function that is called with the fields of each request that had no effect.

    Attributes:
        is_out_of_room: Whether any request has been refused because it was too long.
        was_refused: Whether the latest request was refused for another reason, such as an unsupported field.
    """

    def __init__(self, episode: Episode, on_ignored: Callable[[set[str]], None]) -> None:
        self._episode, self._on_ignored = episode, on_ignored
        self._known: list[_Known] = []
        self._asked: list[_Asked] = []
        self._open = 0
        # Each request repeats all the earlier images and texts, so they are cached to decode and store them only once.
        self._image, self._texts = cache(partial(_image_at, episode)), dict[str, str]()
        self.set_clock(time.monotonic)
        self.is_out_of_room = self.was_refused = False

    def set_clock(self, clock: Callable[[], float]) -> None:
        self._clock, self._last_activity = clock, clock()

    @property
    def idle_seconds(self) -> float:
        return 0.0 if self._open else self._clock() - self._last_activity

    @property
    def has_unanswered(self) -> bool:
        """Whether the harness gave up on a request, or ended, while the policy was still working on it."""
        return not all(each.is_answered for each in self._asked)

    async def respond(self, read: Callable[[ImageReader], ChatRequest]) -> ChatAnswer:
        """Answer the request that `read` returns. If `read` raises, the request counts as refused."""
        episode, self.was_refused = self._episode, True
        request = read(self._image)
        self._on_ignored(request.ignored)
        if request.constraint:  # a schema that cannot be compiled is refused before its messages are recorded
            episode.chat.grammar(_EMPTY_CONTEXT, request.constraint)
        keys = list(map(self._key, request.messages))
        # A client retries after a timeout. The messages must be recorded, and count toward the budget, only once.
        asked = next((each for each in self._asked if each.keys == keys and each.tools == request.tools), None)
        if asked is None:
            self._asked.append(asked := _Asked(keys, request.tools, self._context_for(request, keys)))
        self.was_refused = False
        if (context := asked.context) is None or episode.room_after(context) < 1:
            self.is_out_of_room, asked.is_answered = True, True
            # LiteLLM and LangChain recognize a context overflow by the words "prompt is too long".
            raise RequestError(
                "The prompt is too long: the episode has no room left for a reply within `max_completion_length` and "
                "the model's context.",
                "context_length_exceeded",
            )
        self._open += 1
        try:
            truncate = partial(self._until_stop, request.stops)
            grammar = episode.chat.grammar(context, request.constraint) if request.constraint else None
            reply = await episode.reply(context, request.max_tokens, truncate, request.may_call, grammar)
            asked.is_answered = True
        finally:
            self._open, self._last_activity = self._open - 1, self._clock()

        message, text = reply.message, reply.message["content"]
        written = episode.chat.tokenizer.decode(reply.completion.id_array.tolist()) if request.stops else ""
        if met := [stop for stop in request.stops if stop in written]:
            # Parsing strips the content, which may have removed whitespace that belongs to a stop string.
            positions = [text.index(stop) if stop in text else len(text.removesuffix(stop.strip())) for stop in met]
            message = {**message, "content": text[: min(positions)]}
        # If the ids contain a stop string, which the harness never sees, the next request cannot continue from them.
        self._known.append(_Known([*keys, self._key(message)], request.tools, None if met else reply.after))
        first_stop = min(met, key=written.index, default=None)
        return ChatAnswer(message, reply.completion.finished, len(context.ids), reply.completion.length, first_stop)

    def _context_for(self, request: ChatRequest, keys: list[Any]) -> Context | None:
        """Record the request's new messages. Return None if they leave no room for a reply."""
        episode = self._episode
        if request.tools:
            episode.chat.require_tools()
        longest_first = reversed(sorted(self._known, key=lambda each: len(each.keys)))  # noqa: C413 - the latest wins a tie
        known = next((each for each in longest_first if each.keys == keys[: len(each.keys)]), _Known([], [], None))
        new = request.messages[len(known.keys) :]
        if known.context and known.tools == request.tools and new and all(m["role"] != "assistant" for m in new):
            context = episode.extend(known.context, new)
        elif (context := episode.begin(request.messages, request.tools)) and request.messages is not episode.prompt:
            episode.note(context, new)
        latest = takewhile(lambda message: message["role"] != "assistant", reversed(new))
        results = sum(message["role"] == "tool" for message in latest)
        episode.transcript.results += results
        episode.transcript.dropped_results += results if context is None else 0
        return context

    def _until_stop(self, stops: list[str], completion: Completion) -> Completion:
        """Truncate the completion after the token that completes the first stop string."""
        ids, decode = completion.id_array.tolist(), self._episode.chat.tokenizer.decode

        def has_stop(length: int) -> bool:
            text = decode(ids[:length])
            return any(stop in text for stop in stops)

        if not stops or not has_stop(len(ids)):
            return completion
        return replace(completion.first_tokens(bisect_left(range(len(ids)), True, key=has_stop)), finished=True)

    def _key(self, message: Message) -> Any:
        """Return the key by which messages are compared.

        It ignores a reply's outer whitespace and reasoning, because harnesses often drop them, and the ids of calls.
        """
        if isinstance(content := message["content"], str):
            content = content.strip() if message["role"] == "assistant" else content
            content = self._texts.setdefault(content, content)
        return message["role"], content, [each["function"] for each in message.get("tool_calls", ())]


def _image_at(episode: Episode, url: str) -> Any:
    return read_image(base64.b64decode(url.partition(",")[2]), episode.request.index, episode.rules.image_pixels)
