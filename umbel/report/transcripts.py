"""Converting an episode's transcript to its logged form, and to text."""

from collections.abc import Callable, Mapping
from typing import Any, TypedDict

from PIL import Image

from umbel.report.jsonl import plain
from umbel.report.text import as_number, as_text, shorten
from umbel.transcript import Transcript
from umbel.utils.lists import as_list

_LONGEST = 100_000  # the maximum characters per logged text, because a tool may return any amount
_ENDINGS = {
    "answered": "the policy answered",
    "environment": "the environment ended it",
    "iterations": "it reached the turn limit",
    "turn_length": "a turn reached its token limit",
    "episode_length": "it reached its token limit",
    "result_length": "a result was too long",
    "policy_error": "the policy caused an error",
    "crashed": "it crashed",
}


class LoggedCall(TypedDict):
    name: str
    arguments: str


class LoggedMessage(TypedDict):
    """One message of a logged transcript. docs/watching.md describes the fields."""

    role: str
    name: str | None
    turn: int | None
    reward: float | None
    reasoning: str
    content: str
    calls: list[LoggedCall]
    images: list[str]


class LoggedTranscript(TypedDict):
    messages: list[LoggedMessage]
    ending: str
    error: str | None
    tools: list[Any]


def logged_transcript(transcript: Transcript, name_image: Callable[[Image.Image], str]) -> LoggedTranscript:
    """Convert a transcript for the logs. Any field may be missing or mistyped, since a model or a harness wrote it."""
    turns = {turn.message: (number, turn.reward) for number, turn in enumerate(transcript.turns, start=1)}
    called: dict[str, str] = {}  # a harness identifies a tool result only by the id of its call
    messages = []
    for position, message in enumerate(transcript.messages):
        calls = as_list(message.get("tool_calls"))
        called |= {str(call["id"]): _call(call)["name"] for call in calls if isinstance(call, Mapping) and "id" in call}
        name = message.get("name") or called.get(str(message.get("tool_call_id", "")))
        turn, reward = turns.get(position, (None, None))
        blocks = as_list(message.get("content"))
        images = [block.get("image") for block in blocks if isinstance(block, Mapping)]
        logged = LoggedMessage(
            role=_text(message.get("role")),
            name=_text(name) or None,
            turn=turn,
            reward=plain(reward),
            reasoning=_text(message.get("reasoning_content") or message.get("thinking")),
            content=_text("\n".join(map(_block_text, blocks))),
            calls=list(map(_call, calls)),
            images=[name_image(image) for image in images if isinstance(image, Image.Image)],
        )
        messages.append(logged)
    error, tools = _text(transcript.error) or None, plain(transcript.tools)
    return LoggedTranscript(messages=messages, ending=transcript.ending, error=error, tools=tools)


def transcript_text(transcript: LoggedTranscript) -> str:
    """Format a transcript as text. Message bodies are indented, so that they cannot be mistaken for headings."""
    texts = ("\n".join(filter(None, [heading(message), body(message)])) for message in transcript["messages"])
    return "\n".join(text.replace("\n", "\n  ") for text in texts)


def heading(message: LoggedMessage) -> str:
    parts = [f"{message['role']} {message['name'] or ''}"]
    if message["turn"] is not None:
        parts.append(f"turn {message['turn']}")
    if message["reward"] is not None:
        parts.append(f"reward {as_number(message['reward'])}")
    return "[" + ", ".join(shorten(" ".join(part.split()), 100) for part in parts) + "]"


def body(message: LoggedMessage) -> str:
    reasoning = message["reasoning"] and f"(reasoning) {message['reasoning']}"
    calls = [f"calls {call_text(call)}" for call in message["calls"]]
    return "\n".join(filter(None, [reasoning, message["content"], *calls]))


def call_text(call: LoggedCall) -> str:
    return f"{call['name']}({call['arguments']})"


def why_it_ended(transcript: LoggedTranscript) -> str:
    reason = _ENDINGS.get(transcript["ending"], transcript["ending"])
    return f"Ended because {reason}: {transcript['error']}" if transcript["error"] else f"Ended because {reason}"


def _call(call: Any) -> LoggedCall:
    function = call.get("function", call) if isinstance(call, Mapping) else call
    if not isinstance(function, Mapping):
        return LoggedCall(name="", arguments=_text(function))
    return LoggedCall(name=_text(function.get("name")), arguments=_text(function.get("arguments")))


def _block_text(block: Any) -> str:
    match block:
        case {"type": "text", "text": str(text)} | str(text):
            return text
        case {"type": "image" | "image_url"}:
            return "[image]"
    return _text(block)


def _text(value: Any) -> str:
    if value is None:
        return ""
    return plain(shorten(value if isinstance(value, str) else as_text(plain(value)), _LONGEST))
