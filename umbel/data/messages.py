"""Converting conversations from any supported layout to the messages that chat templates accept."""

import base64
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from umbel.data.cells import structured
from umbel.transcript import Message

MASKED = "masked"  # the key that marks a message as excluded from the loss
CONTENT_KEYS = {"content", "value", "tool_calls"}

_ROLES = {
    alias: role
    for role, aliases in {
        "system": ["system"],
        "user": ["user", "human"],
        "assistant": ["assistant", "gpt", "chatgpt", "model", "bot", "function_call", "tool_call"],
        "tool": ["tool", "observation", "function", "function_response", "tool_response"],
    }.items()
    for alias in aliases
}
_LOSS_FLAGS = ("weight", "loss", "loss_mask", "train", "loss_weight", "loss_scale", "step_loss_mask")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PLAIN_KEYS = {"role", "content"}
_WRITTEN_MESSAGES = re.compile(r"""\s*\[?\s*\{\s*["']\w+["']\s*:""")
_WRITTEN_CHAT = re.compile(
    r"""\s*\[\s*\{\s*["'](role|from|content)["']: .*?["'](system|user|human|assistant|gpt)["']""", re.DOTALL
)
_RESULT_TAGS = re.compile(r"\s*</?tool_response>\s*")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_CALL_TAGS = re.compile(r"</tool_call>\s*<tool_call>")


def is_conversation(value: Any) -> bool:
    return (
        isinstance(value, list) and bool(value) and all(isinstance(each, Mapping) and "role" in each for each in value)
    )


def listed_messages(cell: Any) -> list[Any] | None:
    """Return the messages in a cell without normalizing them, or None if the cell holds something else."""
    if isinstance(cell, str) and not _WRITTEN_MESSAGES.match(cell):
        return None
    value = structured(cell)
    if isinstance(value, dict):  # one message, or a list of them that `datasets` has turned into a dict of lists
        columns = list(value.values())
        are_lists = all(isinstance(each, list) and len(each) == len(columns[0]) for each in columns)
        value = [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)] if are_lists else [value]
    is_list = isinstance(value, list) and bool(value)
    if not (is_list and all(isinstance(each, dict) and each.keys() & {"role", "from"} for each in value)):
        return None
    # A string could also be a prompt or an answer in JSON that happens to have keys such as "from" and "to".
    is_known = any(_raw_role(each).lower() in _ROLES and each.keys() & CONTENT_KEYS for each in value)
    return value if is_known or not isinstance(cell, str) else None


def is_broken_chat(text: str) -> bool:
    """Return whether a string starts like a list of messages but cannot be parsed."""
    return bool(_WRITTEN_CHAT.match(text)) and structured(text) is text


def read_messages(listed: list[Any], index: int) -> list[Message]:
    """Normalize the roles, content, reasoning, tool calls and loss flags of the result of `listed_messages`."""
    messages: list[Message] = []
    unanswered: list[Message] = []
    for given in listed:
        speaker = _raw_role(given)
        message = _message(given, speaker, index)
        if message["role"] == "developer" and not messages:
            message["role"] = "system"
        if message["role"] == "tool" and unanswered:
            call = unanswered.pop(0)
            if speaker != "tool":  # in these layouts, only the order says which tool answered
                message.setdefault("name", call["function"]["name"])
        unanswered = [*unanswered, *message.get("tool_calls", ())] if message["role"] != "user" else []
        if speaker in ("function_call", "tool_call") and messages and messages[-1]["role"] == "assistant":
            messages[-1] = _merged(messages[-1], message, index)
        elif message["role"] == "tool" and "from" in given and str(message["content"]).startswith("<tool_response>"):
            # Hermes datasets include the tags that a chat template would add.
            messages += [message | {"content": part} for part in _RESULT_TAGS.split(message["content"]) if part]
        else:
            messages.append(message)
    return _in_order_of_calls(messages) if any("tool_call_id" in each for each in messages) else messages


def read_tools(cell: Any, index: int) -> list[Any] | None:
    """Return the tool schemas in a cell, or None if it holds something else, such as names for a reward function."""
    tools = structured(cell)
    if isinstance(tools, str) and tools.lstrip().startswith(("[", "{")):
        raise ValueError(f"The 'tools' column of row {index} is not valid JSON: {tools!r:.80}. Correct it.")
    tools = [tools] if isinstance(tools, dict) and tools.keys() & {"name", "function"} else tools
    if not (isinstance(tools, list) and tools and all(isinstance(each, dict) or callable(each) for each in tools)):
        return None
    return [
        {"type": "function", "function": {key: value for key, value in each.items() if key != "type"}}
        if isinstance(each, dict) and "name" in each and each.get("type", "function") == "function"
        else each
        for each in tools
    ]


def is_flag_set(value: Any, name: str, index: int) -> bool:
    if value not in (0, 1):
        raise ValueError(
            f"A message of row {index} has the {name!r} {value!r:.40}. A message is trained on in full or not at all, "
            "so give 0 or 1."
        )
    return bool(value)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def are_blocks(value: Any) -> bool:
    """Return whether the value is a list of text and image blocks, rather than some other list."""
    kinds = ("text", "image")
    return (
        isinstance(value, list)
        and bool(value)
        and all(isinstance(each, Mapping) and each.get("type") in kinds and each["type"] in each for each in value)
    )


def texts(message: Message) -> list[str]:
    content = message.get("content") or ""
    return [content] if isinstance(content, str) else [block.get("text") or "" for block in content]


def _raw_role(message: Message) -> str:
    return str(message.get("role", message.get("from")))


def _merged(reply: Message, calling: Message, index: int) -> Message:
    """Merge a tool call into the preceding reply.

    Some layouts store a turn's text and each call as separate messages.
    """
    if reply.get(MASKED) != calling.get(MASKED):
        raise ValueError(
            f"Row {index} masks only a part of a turn with tool calls. Give all its messages the same flag."
        )
    merged = reply | {"tool_calls": [*reply.get("tool_calls", ()), *calling["tool_calls"]]}
    for key in (key for key in ("content", "reasoning_content") if calling.get(key)):
        merged[key] = "\n".join(filter(None, (texts({"content": each.get(key)})[0] for each in (reply, calling))))
    return merged


def _message(given: Message, speaker: str, index: int) -> Message:
    role = _ROLES.get(speaker.lower(), speaker)
    if given.keys() == _PLAIN_KEYS and type(given["content"]) is str and speaker == role:
        return given
    message = {key: value for key, value in given.items() if value is not None and key != "from"}
    content = _pop_first(message, "content", "value", "refusal")
    thought = _pop_first(message, *_REASONING_KEYS)
    calls = structured(_pop_first(message, "tool_calls", "function_call", "calls") or [])
    if speaker in ("function_call", "tool_call") and not calls:
        (thought, calls), content = _written_calls(content, thought), ""
    if content is None and not (calls or thought):
        raise ValueError(f"A message of row {index} has only {list(given)}. Give it a 'content', or 'tool_calls'.")
    if message.keys() & {"train_detail", "train_details"}:
        raise ValueError(f"Row {index} masks a part of a message. Umbel masks whole messages, with 'train': false.")
    if "calls" in given:  # a message from Umbel's logs
        if message.pop("images", None):
            raise ValueError(f"Row {index} is a logged episode with images, of which logs keep only thumbnails.")
        message = {key: value for key, value in message.items() if key not in ("turn", "reward")}
    flags = [is_flag_set(message.pop(name), name, index) for name in _LOSS_FLAGS if name in message]
    message |= {"role": role, "content": _content("" if content is None else content, role, index)}
    message |= {MASKED: True} if not all(flags) else {}
    message |= {"reasoning_content": str(thought)} if thought else {}
    calls = calls if isinstance(calls, list) else [calls]
    return message | ({"tool_calls": [_call(call, index) for call in calls]} if calls else {})


def _pop_first(message: Message, *keys: str) -> Any:
    """Remove all of `keys`, and return the first non-empty value, or else the first value that was present."""
    values = [message.pop(key) for key in keys if key in message]
    return next(filter(None, values), values[0] if values else None)


def _written_calls(content: Any, thought: Any) -> tuple[Any, Any]:
    """Return the reasoning and tool calls of a ShareGPT message, whose text is optional reasoning and then JSON."""
    if not isinstance(content, str):
        return thought, content or [None]
    if found := _THOUGHT.match(content):
        thought, content = found[1].strip(), content[found.end() :]
    if (text := content.strip()).startswith("<tool_call>"):
        text = f"[{_CALL_TAGS.sub(',', text.removeprefix('<tool_call>').removesuffix('</tool_call>'))}]"
    return thought, structured(text) or [text]


def _content(content: Any, role: str, index: int) -> str | list[Message]:
    if isinstance(content, str):
        return content
    is_data = role == "tool" and not (isinstance(content, list) and content and all(map(_is_block, content)))
    if is_data or isinstance(content, int | float) or content == []:
        return as_text(content) if content != [] or is_data else ""
    return [_block(each, index) for each in (content if isinstance(content, list) else [content])]


def _is_block(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") in ("text", "image", "image_url", "video", "audio")


def _block(block: Any, index: int) -> Message:
    match block:
        case str(text):
            return {"type": "text", "text": text}
        case {"type": "image_url" | "input_image", "image_url": {"url": str(url)} | str(url)}:
            with suppress(ValueError):
                is_inline = url.startswith("data:")
                return {"type": "image", "image": base64.b64decode(url.partition(",")[2]) if is_inline else url}
        case {"type": "image"}:
            return {("image" if key == "value" else key): value for key, value in block.items() if value is not None}
        case {"type": kind} if kind not in ("text", "input_text", "output_text"):
            raise NotImplementedError(f"Row {index} has a block of type {kind!r:.40}. Umbel takes text and images.")
        case {"text": str(text)} | {"value": str(text)} | {"content": str(text)}:
            return {"type": "text", "text": text}
        case {"image": image}:
            return {"type": "image", "image": image}
    raise ValueError(f"Row {index} has the content block {block!r:.80}. Write it as {{'type': 'text', 'text': '…'}}.")


def _call(call: Any, index: int) -> Message:
    """Normalize a tool call.

    Arguments in a JSON string (as from OpenAI) are parsed, or templates would quote them twice.
    """
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        function = call.get("function") or call
        arguments = structured(given) if isinstance(given := _arguments(function), str) else given
        others = {"id": call["id"]} if call.get("id") else {}
        return {"type": "function", **others, "function": {"name": function["name"], "arguments": {**arguments}}}
    raise ValueError(
        f"Row {index} has the tool call {call!r:.120}. Write it as "
        "{'type': 'function', 'function': {'name': '…', 'arguments': {…}}}."
    )


def _arguments(function: Message) -> Any:
    given = {key: value for key, value in function.items() if value and key not in ("name", "id", "type", "index")}
    found = [given[key] for key in ("arguments", "parameters", "args", "input") if key in given]
    return found[0] if found else None if given else {}  # a call with only unknown keys is refused


def _in_order_of_calls(messages: list[Message]) -> list[Message]:
    """Sort tool results into the order of their calls. Most templates match them by order, and OpenAI by id."""
    for position, message in enumerate(messages, start=1):
        ids = [call.get("id") for call in message.get("tool_calls", ())]
        results = {each.get("tool_call_id"): each for each in messages[position : position + len(ids)]}
        if len(results) == len(ids) > 1 and None not in ids and results.keys() == set(ids):
            messages[position : position + len(ids)] = [results[each] for each in ids]
    return messages
