"""The row reader that all trainers share. It turns any supported layout into an `Example`, without a tokenizer."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from umbel.data.cells import is_blank, is_missing, size_fault, structured
from umbel.data.images import IMAGE_COLUMNS, column_images, with_images
from umbel.data.messages import (
    MASKED,
    as_text,
    is_broken_chat,
    is_flag_set,
    listed_messages,
    read_messages,
    read_tools,
    texts,
)
from umbel.data.token_rows import Tokens, read_tokens
from umbel.transcript import Message

Goal: TypeAlias = Literal["imitation", "pairs", "labels", "prompts"]
Content: TypeAlias = str | list[Message]

CHAT_COLUMNS = ("messages", "conversations", "conversation")
# The command line matches these column names regardless of case.
LAYOUT_COLUMNS = (*CHAT_COLUMNS, "text", "tools", "system", "instruction", "input", "output", "history", "kto_tag")
_NEEDS = {
    "imitation": "SFT learns from 'text', 'messages', 'prompt' and 'completion', 'instruction' and 'output', or "
    "'input_ids'. Rename columns, or set `dataset_text_field` or `formatting_func`.",
    "pairs": "Give each row a 'chosen' and a 'rejected' completion. For labeled completions, use `KTOTrainer`.",
    "labels": "KTO learns from 'prompt', 'completion' and 'label', from 'chosen' and 'rejected', or from prompts alone "
    "if you pass `reward_funcs`.",
    "prompts": "Rename the column of prompts, for example with `dataset.rename_column('question', 'prompt')`.",
}
_LABELS = dict.fromkeys(("1", "1.0", "true", "t", "yes", "y"), True)
_LABELS |= dict.fromkeys(("0", "0.0", "false", "f", "no", "n"), False)
_QUESTIONS = ("question", "query", "input", "problem")
_LOG = "completion log"
_LAST_WORD = re.compile(r"\s[A-Za-z0-9]*\Z")
_MEDIA_FILE = re.compile(r"\.(mp[34g]|m4[av]|avi|mov|mkv|webm|gif|wmv|flv|mpeg|wav|flac|ogg|opus|aac)\b", re.IGNORECASE)
_SHORTENED = re.compile(r" \[\.\.\. [\d,]+ characters \.\.\.\] ")


@dataclass
class Example:
    """A normalized row. A plain text or a whole conversation is stored as a completion with an empty prompt.

    Attributes:
        layout: The name of the layout that was recognized.
        prompt: A string, or messages in which each image block holds its image.
        completions: Empty for a trainer that samples, two for a pair, and otherwise one. Each has the prompt's type.
        labels: Whether each completion is desirable, if the row has labels.
        tokens: The documents of a pre-tokenized row, which has no prompt and no completions.
        options: The row's own keyword arguments for the chat template, including `tools`.
        columns: The original row, for hooks and reward functions.
        ignored: The names of the non-empty columns that were not read.
        only_replies: Whether the assistant's messages are the only targets.
    """

    index: int
    layout: str
    prompt: Content = ""
    completions: Sequence[Content] = ()
    labels: Sequence[bool] = ()
    tokens: Sequence[Tokens] = ()
    options: dict[str, Any] = field(default_factory=dict)
    columns: Mapping[str, Any] = field(default_factory=dict)
    ignored: Sequence[str] = ()
    only_replies: bool = False

    @property
    def messages(self) -> list[Message]:
        return [message for part in (self.prompt, *self.completions) if isinstance(part, list) for message in part]

    def sides(self) -> list["Example"]:
        """Return one labeled example for each completion."""
        pairs = zip(self.completions, self.labels, strict=True)
        return [replace(self, completions=[completion], labels=[label]) for completion, label in pairs]


class _Cells:
    """A row's cells, with a record of which ones have been read."""

    def __init__(self, row: Mapping[str, Any], index: int) -> None:
        self.index, self.names, self.read = index, row.keys(), set[str]()
        self.cells = {name: cell for name, cell in row.items() if not is_missing(cell)}
        self.filled = {name for name, cell in self.cells.items() if not is_blank(cell)}

    def find(self, *names: str) -> str | None:
        return next((name for name in names if name in self.filled), None)

    def take(self, *names: str) -> Any:
        """Return the first non-empty cell among `names` and mark it as read, or return None."""
        if (name := self.find(*names)) is None:
            return None
        self.read.add(name)
        return self.cells[name]

    def content(self, name: str) -> Content:
        cell = self.take(name) if name in self.filled else self.cells.get(name)
        if listed := listed_messages(cell):
            return read_messages(listed, self.index)
        if isinstance(cell, str) and is_broken_chat(cell):
            raise ValueError(
                f"The {name} of row {self.index} begins as a list of messages, but is not valid JSON: {cell!r:.80}. "
                "pandas writes arrays to a table without commas, so save such data as Parquet or JSONL."
            )
        if isinstance(cell, str) and name not in CHAT_COLUMNS:
            return cell
        raise TypeError(
            f"The {name} of row {self.index} is {cell!r:.80}. It must be {'a string, or ' * (name not in CHAT_COLUMNS)}"
            "a list of messages such as [{'role': 'user', 'content': '…'}]."
        )

    def completion(self, name: str, prompt: Content | None) -> Content:
        """Read a completion. A string that only resembles messages stays text, since the target may be JSON."""
        cell = self.cells.get(name)
        if isinstance(cell, str) and prompt and not (isinstance(prompt, list) and is_broken_chat(cell)):
            listed = listed_messages(cell) if isinstance(prompt, list) else None
            if not listed or listed[0].get("role", listed[0].get("from")) not in ("assistant", "gpt"):
                self.read.add(name)
                return cell
        return self.content(name)

    def lacking(self, name: str, goal: Goal) -> ValueError:
        if name in self.names:
            return ValueError(f"The {name} of row {self.index} is missing. Fill it in or filter the row out.")
        lack = "has only the columns" if goal == "imitation" else f"has no {name!r} column, only"
        return ValueError(f"Row {self.index} {lack} {list(self.names)!r:.400}. {_NEEDS[goal]}")


@dataclass(frozen=True)
class Reader:
    """A reader of rows for one kind of trainer. A row that it cannot read raises an error that names the row.

    A row may fit several layouts, as in UltraFeedback, so `goal` decides which columns are used. Without
    `needs_prompt`, a pair's sides may have nothing in common. The other attributes mirror the options of `SFTConfig`.
    """

    goal: Goal = "prompts"
    text_field: str = "text"
    formatting_func: Callable[[Any], str] | None = None
    completion_only: bool | None = None
    assistant_only: bool = False
    needs_prompt: bool = True

    def read(self, row: Any, index: int) -> Example:
        """Normalize a row. Images in its columns are not moved into its messages until `place_images` is called."""
        if not isinstance(row, Mapping):
            raise TypeError(f"Row {index} is a {type(row).__name__}. Each row must be a dict of its columns.")
        if fault := size_fault(dict(row)):
            raise ValueError(f"Row {index} {fault}")
        layout, unwrapped = _unwrapped(row, index, self.goal)
        cells = _Cells(unwrapped, index)
        example = self._plain(cells, row) if self.goal == "imitation" else None
        if example is None:
            example = self._dialogue(cells)
            _refuse_media(cells)
        cells.read.update(IMAGE_COLUMNS)
        if isinstance(more := cells.cells.get("input"), str) and example.prompt and _last_text(example).endswith(more):
            cells.read.add("input")  # `--prompt_column instruction` has appended it
        example.layout, example.columns = layout or example.layout, row
        # The completions of `umbel generate` hold tool results too, which the model did not write.
        example.only_replies |= layout == _LOG or {"row", "finished", "completion"} <= row.keys()
        if self.goal == "prompts" and is_blank(row.get("solution")) and (truth := _ground_truth(row)) is not None:
            example.layout, example.columns = "verl", {**row, "solution": truth}
        self._check_loss_options(example)
        example.ignored = [name for name in cells.cells if name in cells.filled and name not in cells.read]
        return example

    def _plain(self, cells: _Cells, row: Mapping[str, Any]) -> Example | None:
        """Read token ids or a plain text, or return None if the row has a prompt or a conversation to train on."""
        index, name = cells.index, self.text_field
        if self.formatting_func:
            text, cells.read = self.formatting_func(row), set(cells.cells)
        elif name != "text" and name not in cells.cells:
            raise ValueError(f"`dataset_text_field` is {name!r}, but row {index} has {list(cells.cells)}.")
        elif name == "text" and (cells.find("input_ids") or cells.cells.get("input_ids") == []):
            tokens = read_tokens(cells.take, index, self.completion_only, self.assistant_only)
            return Example(index, "packed token ids" if len(tokens) > 1 else "token ids", tokens=tokens)
        elif name != "text" or (name in cells.cells and not _has_completion(cells) and not cells.find(*CHAT_COLUMNS)):
            if name == "text" and name not in cells.filled and cells.find("instruction"):
                return None
            text = cells.take(name) or cells.cells[name]
        else:
            return None
        if not (isinstance(text, str) and text):
            raise ValueError(f"The text of row {index} is {text!r:.80}. Give a string, or filter the row out.")
        return Example(index, "plain text", "", [text])

    def _dialogue(self, cells: _Cells) -> Example:
        goal, index = self.goal, cells.index
        is_pair = goal == "pairs" or (goal == "labels" and not cells.find("label", "kto_tag"))
        is_pair = is_pair and bool(cells.find("chosen", "rejected"))
        if goal == "pairs" and not is_pair and not cells.find("rejected_response"):
            raise cells.lacking("chosen", goal)
        example = _read_pair(cells) if is_pair else _read_single(cells, goal)
        if goal == "labels" and not example.labels:
            if "label" not in cells.cells and "kto_tag" not in cells.cells:
                raise cells.lacking("label", goal)
            example.labels = [read_label(cells.take("label", "kto_tag"), index)]
        if not example.prompt and self.needs_prompt and (goal != "imitation" or isinstance(example.prompt, str)):
            raise ValueError(f"The prompt of row {index} is empty. Fill it in or filter the row out.")
        if example.messages:
            example.prompt = _as_messages(example.prompt, "user")
            example.completions = [_as_messages(each, "assistant") for each in example.completions]
            _add_system_message(example, cells)
            example.options = _template_options(cells)
        example.only_replies |= self.assistant_only
        return example

    def _check_loss_options(self, example: Example) -> None:
        if self.completion_only and not (example.prompt or example.tokens):
            raise ValueError(
                f"`completion_only_loss` needs a 'prompt' and a 'completion', which row {example.index} lacks. For a "
                "chat's replies, set `assistant_only_loss` instead."
            )
        if not self.assistant_only or example.tokens:
            return
        if not (roles := [each["role"] for each in example.messages]):
            raise ValueError(
                f"`assistant_only_loss` needs lists of messages, but row {example.index} has strings. Remove it."
            )
        if "assistant" not in roles[max(len(example.prompt), 1) :]:
            raise ValueError(
                f"Row {example.index} has no reply of the 'assistant', only the roles {list(dict.fromkeys(roles))}. "
                "Filter it out."
            )


def read_label(value: Any, index: int) -> bool:
    spelling = str(value.item() if hasattr(value, "item") else value).strip().lower()
    if spelling not in _LABELS:
        raise ValueError(
            f"The label of row {index} is {value!r:.80}. Give true or 1 for a desirable completion and false or 0 for "
            "an undesirable one. Turn scores or −1 into those first, and filter out rows without a label."
        )
    return _LABELS[spelling]


def alpaca_prompt(instruction: Any, more: Any) -> str:
    return "\n".join(as_text(each) for each in (instruction, more) if not is_blank(each))


def _unwrapped(row: Mapping[str, Any], index: int, goal: Goal) -> tuple[str | None, Mapping[str, Any]]:
    """Convert an OpenAI preference row or a line of Umbel's completion logs to the standard column names."""
    if row.get("preferred_output") is not None and isinstance(request := structured(row.get("input")), dict):
        sides = {"chosen": row["preferred_output"], "rejected": row.get("non_preferred_output")}
        return "OpenAI preference pair", {name: row.get(name) for name in ("system", "tools")} | request | sides
    if not {"format_version", "attempt", "finished"} <= row.keys() or is_blank(row["attempt"]):
        return None, row
    transcript = structured(row.get("transcript")) or {}
    completion = transcript.get("messages") or row.get("completion")
    if is_blank(prompt := row.get("given_prompt")) or row.get("images"):
        raise ValueError(
            f"Row {index} is from a completion log that does not hold its whole prompt, because an earlier release "
            "wrote it or it has images. Build 'messages' from the dataset's row and the logged completion."
        )
    if goal != "prompts" and (
        row["finished"] is False or transcript.get("error") or _SHORTENED.search(str(completion))
    ):
        raise ValueError(
            f"Row {index} is a logged completion that is incomplete: it was truncated, crashed, or has a text of over "
            "100,000 characters. Filter out such rows, for example by their 'finished' field."
        )
    own = {"prompt": prompt, "completion": completion, "tools": transcript.get("tools"), "label": row.get("label")}
    own["system"] = row.get("system")
    return _LOG, own | {"chat_template_kwargs": (structured(row.get("columns")) or {}).get("chat_template_kwargs")}


def _has_completion(cells: _Cells) -> bool:
    """Return whether the row has a prompt and a completion. An empty completion counts if there is no chat."""
    may_be_empty = cells.find("prompt") and not cells.find(*CHAT_COLUMNS)
    return "prompt" in cells.cells and "completion" in (cells.cells if may_be_empty else cells.filled)


def _read_single(cells: _Cells, goal: Goal) -> Example:
    """Read a prompt, and also its completion unless the trainer samples completions."""
    index, wants_reply = cells.index, goal != "prompts"
    if _has_completion(cells) if wants_reply else cells.find("prompt"):
        prompt = cells.content("prompt")
        completions = [cells.completion("completion", prompt)] if wants_reply else []
        layout = "prompt and completion" if wants_reply else "prompt"
        return Example(index, layout, prompt, completions)
    if chat := _read_chat(cells):
        layout, messages = chat
        if not wants_reply:
            layout += ", without its last reply" * (is_whole := messages[-1]["role"] == "assistant")
            return Example(index, layout, messages[: len(messages) - is_whole])
        if goal == "imitation":
            return Example(index, layout, [], [messages])
        if messages[-1]["role"] != "assistant":
            raise ValueError(f"The conversation of row {index} must end in the assistant's reply that it rates.")
        if goal == "pairs" or (cells.find("rejected_response") and not cells.find("label", "kto_tag")):
            return Example(
                index, layout, messages[:-1], [messages[-1:], cells.content("rejected_response")], (True, False)
            )
        return Example(index, layout, messages[:-1], [messages[-1:]])
    is_alpaca = "instruction" in cells.cells and cells.find("instruction", "input")
    if is_alpaca and (not wants_reply or "output" in cells.cells or "response" in cells.cells):
        history = _read_alpaca(cells)
        if not wants_reply:
            return Example(index, "Alpaca", history)
        output = cells.take("output", "response")
        reply = [{"role": "assistant", "content": "" if output is None else as_text(output)}]
        start = 1 if goal == "imitation" else len(history)  # as in LlamaFactory, SFT learns the history's replies too
        return Example(index, "Alpaca", history[:start], [history[start:] + reply], only_replies=True)
    if "prompt" in cells.names and not cells.find("prompt"):
        raise ValueError(f"The prompt of row {index} is empty. Fill it in or filter the row out.")
    raise cells.lacking("completion" if "prompt" in cells.cells else "prompt", goal)


def _read_pair(cells: _Cells) -> Example:
    index, layout = cells.index, "pair"
    if missing := [name for name in ("chosen", "rejected") if name not in cells.cells]:
        raise cells.lacking(missing[0], "pairs")
    prompt: Any = cells.content("prompt") if cells.find("prompt") else None
    chosen: Any = cells.content("chosen")
    rejected: Any = cells.content("rejected")
    are_whole = all(isinstance(side, list) and side[0]["role"] != "assistant" for side in (chosen, rejected))
    if prompt is None and not are_whole and (chat := _read_chat(cells)):
        layout, prompt = f"{chat[0]} pair", chat[1]
    elif prompt is None and not are_whole and cells.find("instruction"):
        layout, prompt = "Alpaca pair", _read_alpaca(cells)
    elif prompt is None or (are_whole and isinstance(prompt, str)):
        if type(chosen) is not type(rejected):
            raise ValueError(f"The 'chosen' and 'rejected' of row {index} must both be strings, or both be messages.")
        for name in (name for name in _QUESTIONS if isinstance(chosen, str) and name in cells.filled):
            if str(cells.cells[name]).strip() not in chosen:
                raise ValueError(
                    f"Row {index} has no 'prompt', and its two sides do not hold its {name!r}. Rename that column, "
                    f"or pass `--prompt_column {name}`."
                )
        cells.read.discard("prompt")
        shared = implicit_prompt_length(chosen, rejected)
        layout, prompt, chosen, rejected = (
            "pair with an implicit prompt",
            chosen[:shared],
            chosen[shared:],
            rejected[shared:],
        )
    elif are_whole and chosen[: len(prompt)] == prompt == rejected[: len(prompt)]:
        chosen, rejected = chosen[len(prompt) :], rejected[len(prompt) :]
    if [] in (chosen, rejected):
        raise ValueError(
            f"The 'chosen' or the 'rejected' of row {index} has no message after the prompt. Add its reply."
        )
    return Example(index, layout, prompt, [chosen, rejected], (True, False))


def _read_chat(cells: _Cells) -> tuple[str, list[Message]] | None:
    if (name := cells.find(*CHAT_COLUMNS)) is None:
        return None
    messages: Any = cells.content(name)
    flags = structured(cells.cells.get("loss_mask"))
    if isinstance(flags, list) and flags:
        if len(cells.take("loss_mask") and flags) != len(messages):
            raise ValueError(f"The 'loss_mask' of row {cells.index} needs a 0 or a 1 for each of its messages.")
        is_masked = (not is_flag_set(flag, "loss_mask", cells.index) for flag in flags)
        messages = [each | {MASKED: True} if masks else each for each, masks in zip(messages, is_masked, strict=True)]
    return "messages" if name == "messages" else "ShareGPT", messages


def _read_alpaca(cells: _Cells) -> list[Message]:
    history = structured(cells.take("history") or [])
    if not isinstance(history, list) or not all(isinstance(each, list) and len(each) == 2 for each in history):
        raise ValueError(f"The 'history' of row {cells.index} must be a list of [question, reply] pairs.")
    turns = [text for pair in history for text in pair]
    turns.append(alpaca_prompt(cells.take("instruction"), cells.take("input", "context")))
    return [
        {"role": ("user", "assistant")[position % 2], "content": as_text(text)} for position, text in enumerate(turns)
    ]


def _last_text(example: Example) -> str:
    return example.prompt if isinstance(example.prompt, str) else "".join(texts(example.prompt[-1]))


def _as_messages(content: Content, role: str) -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def _add_system_message(example: Example, cells: _Cells) -> None:
    """Prepend the `system` column as a message, unless the conversation has its own system message."""
    if not isinstance(cells.cells.get("system"), str):
        return
    starts: Any = [example.prompt] if example.prompt else example.completions  # a pair's sides may share no prompt
    for messages in starts:
        if messages[0]["role"] != "system" and (system := cells.take("system")):
            messages.insert(0, {"role": "system", "content": system})


def _template_options(cells: _Cells) -> dict[str, Any]:
    options = structured(cells.take("chat_template_kwargs") or {})
    if not isinstance(options, dict):
        raise ValueError(f"The 'chat_template_kwargs' of row {cells.index} are {options!r:.80}. Give a dict, or JSON.")
    if (thinks := cells.take("enable_thinking")) is not None:
        options = {"enable_thinking": _LABELS.get(str(thinks).lower(), thinks)} | options
    if (name := cells.find("tools", "functions")) and (tools := read_tools(cells.cells[name], cells.index)):
        cells.read.add(name)
        options["tools"] = tools
    return options


def place_images(example: Example) -> None:
    """Put the images of a row's columns into its messages."""
    images, index = column_images(example.columns), example.index
    if all(column_images({name: example.columns.get(name)}) for name in IMAGE_COLUMNS):
        raise ValueError(f"Row {index} has both an 'image' and 'images'. Keep one of those columns.")
    if isinstance(prompt := example.prompt, str):
        raise TypeError(
            f"Row {index} has an image, which a plain text has no place for. Its prompt must be a list of messages, "
            "such as [{'role': 'user', 'content': '…'}]."
        )
    chats = [with_images([*prompt, *each], images, index) for each in example.completions or [[]]]
    example.prompt = chats[0][: len(prompt)]
    example.completions = [chat[len(prompt) :] for chat in chats] if example.completions else []


def _refuse_media(cells: _Cells) -> None:
    for name in cells.filled & {"video", "videos", "audio", "audios"}:
        cell = cells.cells[name]
        values = cell if isinstance(cell, list) else [cell]
        if any(
            not isinstance(each, str | int) or _MEDIA_FILE.search(str(each)) or os.sep in str(each) for each in values
        ):
            raise NotImplementedError(
                f"Row {cells.index} has the column {name!r}, but Umbel takes only text and images, so the model would "
                "train without it. Remove the column if that is what you want."
            )


def _ground_truth(row: Mapping[str, Any]) -> Any:
    settings = structured(row.get("reward_model"))
    return settings.get("ground_truth") if isinstance(settings, dict) else None


def implicit_prompt_length(chosen: Content, rejected: Content) -> int:
    """Return the length of a pair's shared prompt, which ends at a word boundary or before each side's last message."""
    shared = common_length(chosen, rejected)
    if isinstance(chosen, str):
        return len(_LAST_WORD.sub("", chosen[:shared]))
    return min(shared, len(chosen) - 1, len(rejected) - 1)


def common_length(first: Any, second: Any) -> int:
    """Return the length of the longest common prefix of two sequences."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # slices compare in C
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low
