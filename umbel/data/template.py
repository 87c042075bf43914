"""Rendering messages with a model's chat template, and probing the template to learn its format."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from umbel.data.chat_text import ChatText
from umbel.data.images import as_blocks
from umbel.data.message_style import find_style, with_thinking_tags
from umbel.data.probe_messages import (
    ANSWER,
    ANSWERING,
    ARGUMENT,
    ASKING,
    CALLING,
    DESCRIPTION,
    QUESTION,
    RESULT,
    RETURNING,
    THOUGHT,
    TOOL_NAME,
    TOOLS,
    call,
    text_after,
    without_errors,
)
from umbel.data.reader import common_length
from umbel.transcript import Message

THINKING_TAGS = [
    ("<think>", "</think>"),
    ("<|channel>thought", "<channel|>"),  # Gemma 4
    ("[THINK]", "[/THINK]"),  # Mistral
    ("<seed:think>", "</seed:think>"),
    ("<mm:think>", "</mm:think>"),  # MiniMax
    ("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
]
# Llama ends tool calls with this token, although its template writes it only for built-in tools.
_UNRENDERED_STOPS = ("<|eom_id|>",)


@dataclass
class RunDate:
    """The date and time that a template renders. It is frozen, so that a row has the same tokens throughout a run."""

    now: datetime = field(default_factory=lambda: datetime.now())
    is_written: bool = False


class ChatTemplate:
    """A chat template whose format is inferred from probe conversations, so that fine-tuned variants work too.

    Args:
        processor: The processor of a vision-language model. Its template is used if `has_images` is set, or if the
            tokenizer's template cannot render text.
        options: The run's `chat_template_kwargs`.

    Attributes:
        stops: Every token that ends an assistant turn, including the tokenizer's EOS token.
        text_end, call_end: The tokens that the template writes after a reply and after a tool call.
        closing: The same as `text_end`, or empty if that token opens the next turn instead of closing this one.
        with_call: A rendered probe conversation with reasoning, a tool call and its result.
    """

    def __init__(
        self,
        tokenizer: Any,
        processor: Any = None,
        has_images: bool = False,
        options: Mapping[str, Any] = {},
        date: RunDate | None = None,
    ) -> None:
        self.tokenizer, self._options, self._date = tokenizer, options, date or RunDate()
        self._owner = tokenizer
        self._writes_date = any("strftime_now" in str(each.chat_template) for each in (tokenizer, processor) if each)
        self._date.is_written |= self._writes_date
        self._try_render = without_errors(self.render)
        # The templates of some vision-language models ignore any content that is not in blocks.
        self.uses_processor = False
        if processor is not None and (has_images or QUESTION not in self._try_render([ASKING])):
            self._owner, self.uses_processor = processor, True
        self.source = str(self._owner.chat_template or "")
        self.style = find_style(self._try_render)
        self.with_call = self.probe(ASKING, {**CALLING, "reasoning_content": THOUGHT}, RETURNING, tools=TOOLS)
        self._image_text = (
            _inserted(self.probe(ASKING), self._try_render([_IMAGE_MESSAGE])) if self.uses_processor else ""
        )
        seen = f"{self.source}{self.with_call}{self.probe(ASKING, add_generation_prompt=True)}{self._image_text}"
        self.text = ChatText(tokenizer, seen)
        self.thinking_tags = next((tags for tags in THINKING_TAGS if tags[1] in seen), None)
        if self.thinking_tags:
            self.style = with_thinking_tags(self.style, self.thinking_tags, self._try_render)
        self._find_stops()
        self._rendered_roles: dict[tuple[str, bool], bool] = {}

    def render(self, messages: list[Message], **options: Any) -> str:
        """Render messages that `prepared` has returned. Image placeholders are not expanded."""
        given = as_blocks(messages) if self.uses_processor else messages
        return self._owner.apply_chat_template(given, **self._keywords(options) | {"tokenize": False})

    def generation_blocks(self, messages: list[Message], **options: Any) -> list[tuple[int, int]]:
        """Return the start and stop of each `{% generation %}` block, as character offsets from the text's end."""
        options = self.tokenizer.special_tokens_map | self._keywords(options)
        (text,), (spans,) = render_jinja_template(
            [as_blocks(messages) if self.uses_processor else messages],
            return_assistant_tokens_mask=True,
            **options | {"chat_template": self._source_for(options)},
        )
        return [(len(text) - start, len(text) - stop) for start, stop in spans]

    def prepared(self, messages: list[Message]) -> list[Message]:
        """Return the messages in the form that this template reads, escaped so that no text can forge a turn."""
        return self.style.conversation(list(map(self._escaped, messages)))

    def prepared_tools(self, tools: list[Any]) -> list[Any]:
        """Return the tool schemas in this template's format, escaped because they may come from a third party."""
        if self._reads_bare_tools:
            tools = [each.get("function", each) if isinstance(each, dict) else each for each in tools]
        return self.escaped_text(tools)

    def escaped_text(self, value: Any) -> Any:
        """Escape the tokens that delimit turns. Markup such as `<think>` and user-added tokens are not escaped."""
        return self.text.escaped(value, self._delimiters)

    def probe(self, *messages: Message, **options: Any) -> str:
        """Render probe messages, or return an empty string if the template rejects them."""
        return self._try_render(self.style.conversation(list(messages)), **options)

    def require_support(self, messages: list[Message], index: int) -> None:
        """Raise if the template would leave out a whole message, or a tool call."""
        if not self.source and "chat_template" not in self._options:
            raise ValueError(
                f"Row {index} is a chat, but the tokenizer has no chat template. Set `tokenizer.chat_template`, or in "
                "SFT `chat_template_path`, or give prompts as strings."
            )
        remedy = "Give the tokenizer a template that writes them, in SFT by `chat_template_path`."
        for position, message in enumerate(messages):
            if len(message.get("tool_calls", ())) > self._max_calls:
                raise ValueError(
                    f"Row {index} has tool calls, but the chat template leaves them out, or some of them. {remedy}"
                )
            if not self._renders(role := message["role"], position > 0):
                raise ValueError(
                    f"Row {index} has messages with the role {role!r:.40}, but the chat template leaves them out"
                    f"{' at that position' * (role == 'system')}. {remedy} Or change their role."
                )

    @cached_property
    def renders_tools(self) -> bool:
        return self._reads_bare_tools or DESCRIPTION in (self.with_call or self.probe(ASKING, tools=TOOLS))

    @cached_property
    def _reads_bare_tools(self) -> bool:
        """Whether the template accepts a tool schema only without OpenAI's `{"type": "function"}` wrapper."""
        wrapped, bare = (self.probe(ASKING, tools=tools) for tools in (TOOLS, [TOOLS[0]["function"]]))
        return TOOL_NAME in bare and TOOL_NAME not in wrapped

    @cached_property
    def keeps_last_reply(self) -> bool:
        """Whether a finished conversation renders as the last reply's prompt, the reply, and a stop token."""
        opening, text = self.probe(ASKING, add_generation_prompt=True), self.probe(ASKING, ANSWERING)
        return text.startswith(opening) and text.rstrip().endswith(tuple(self.stops))

    @cached_property
    def image_mark(self) -> str:
        """The text that the template writes once for each image."""
        controls = self.text.controls_in(self._image_text)
        token = getattr(self._owner, "image_token", None)
        return token if token in controls else next(iter(controls), self._image_text.strip())

    def _keywords(self, options: Mapping[str, Any]) -> dict[str, Any]:
        keywords = {**self._options, **options}
        if self._writes_date:
            keywords["chat_template"] = _date_macro(self._date.now) + self._source_for(keywords)
        return keywords

    def _source_for(self, keywords: Mapping[str, Any]) -> str:
        """Return the template source for these keywords. A tokenizer or processor may have several named templates."""
        own = self._owner.chat_template if self.uses_processor else None
        given = keywords.get("chat_template", own.get("default") if isinstance(own, dict) else own)
        return self.tokenizer.get_chat_template(given, keywords.get("tools"))

    def _escaped(self, message: Message) -> Message:
        """Escape a message. In tool results and tool call arguments, every control token is escaped."""
        if message["role"] == "tool":
            return self.text.escaped(message)
        escaped = {key: self.escaped_text(value) for key, value in message.items()}
        return (
            escaped | {"tool_calls": self.text.escaped(message["tool_calls"])} if "tool_calls" in message else escaped
        )

    @cached_property
    def _delimiters(self) -> Any:
        system = {"role": "system", "content": QUESTION}
        chats = (self.probe(*start, ASKING, ANSWERING, ASKING, add_generation_prompt=True) for start in ([], [system]))
        found = {*self.text.controls_in("".join(chats) + self._image_text), *self.stops}
        found |= self.text.special & set(self.text.controls_in(self.with_call))
        found |= {token for token in self.tokenizer.special_tokens_map.values() if isinstance(token, str)}
        markup = self.text.controls_in("".join(self.thinking_tags or ()))
        return self.text.pattern_for((found & self.text.controls.keys()) - set(markup))

    def _renders(self, role: str, is_later: bool) -> bool:
        """Return whether the template renders messages with this role.

        A template that rejects the probe counts as rendering it, because it raises its own clearer error for the real
        row.
        """
        if role in ("user", "assistant"):
            return True
        if (role, is_later) not in self._rendered_roles:
            message = {**RETURNING, "role": role}
            later = [(ASKING, CALLING, message), (ASKING, ANSWERING, message, ASKING)]
            texts = list(filter(None, (self.probe(*each) for each in (later if is_later else [(message, ASKING)]))))
            self._rendered_roles[role, is_later] = any(RESULT in text for text in texts) or not texts
        return self._rendered_roles[role, is_later]

    @cached_property
    def _max_calls(self) -> float:
        for count in (1, 2):
            text = self.probe(ASKING, {**CALLING, "tool_calls": [call()] * count}, tools=TOOLS)
            if text and text.count(ARGUMENT) < count:
                return count - 1
        return float("inf")

    def _find_stops(self) -> None:
        """Find the stop tokens by comparing what follows a turn when it is last and when another message follows."""
        controls_in, eos = self.text.controls_in, self.tokenizer.eos_token
        last = controls_in(text_after(self.probe(ASKING, ANSWERING), ANSWER))
        followed = controls_in(text_after(self.probe(ASKING, ANSWERING, ASKING), ANSWER).partition(QUESTION)[0])
        shared = _common_start(last, followed)
        # gpt-oss stops at one token but keeps another in the history. GLM has no end-of-turn token, and stops at the
        # token that opens the next message.
        self.text_end = eos if eos in shared else next(iter(followed), "")
        self.closing = self.text_end if last else ""
        text_stop = self.text_end if shared or not last else last[0]

        last = controls_in(text_after(self.probe(ASKING, CALLING, tools=TOOLS), ARGUMENT))
        followed = controls_in(text_after(self.with_call, ARGUMENT).partition(RESULT)[0])
        shared = _common_start(last, followed)
        if self.text_end in followed:
            self.call_end = self.text_end
        else:
            self.call_end = next(iter(shared[-1:] if self.closing else followed[len(shared) :]), "")
        stops = (text_stop, self.call_end, *_UNRENDERED_STOPS, eos)
        self.stops = [stop for stop in dict.fromkeys(stops) if stop in self.text.controls]


_IMAGE_MESSAGE: Message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}


def opening_options(messages: list[Message]) -> dict[str, bool]:
    """Return the template's options for prompting the next reply, or for continuing a prefilled one."""
    continues = messages[-1]["role"] == "assistant"
    return {"add_generation_prompt": not continues, "continue_final_message": continues}


@contextmanager
def naming_row(index: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # a template is a program, and may raise anything
        raise ValueError(
            f"The chat template could not format row {index}: {error} Correct the messages, set "
            "`tokenizer.chat_template`, or give prompts as strings."
        ) from error


@lru_cache(maxsize=4)
def _date_macro(now: datetime) -> str:
    """Return a Jinja macro that shadows transformers' `strftime_now`, since a template cannot be given a function."""
    codes = {f"%{letter}": now.strftime(f"%{letter}") for letter in "aAbBcdHIjmMpSUwWxXyYzZ"}
    codes |= {"%-d": str(now.day), "%-m": str(now.month), "%e": f"{now.day:2}", "%F": now.date().isoformat()}
    filters = "".join(f" | replace({code!r}, {value!r})" for code, value in codes.items())
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n"


def _inserted(without: str, text: str) -> str:
    """Return the part of `text` before the question that `without` does not contain."""
    without, text = without.partition(QUESTION)[0], text.partition(QUESTION)[0]
    start = common_length(without, text)
    return text[start if start == len(without) else max(text.rfind("<", 0, start + 1), 0) :]


def _common_start(first: list[str], second: list[str]) -> list[str]:
    return first[: common_length(first, second)]
