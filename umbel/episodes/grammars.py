"""Grammars for a turn that must call a tool or match a JSON schema, in the syntax of the model's chat template."""

import json
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from umbel.data.probe_messages import ANSWER, ANSWERING, ASKING, QUESTION, THOUGHT, TOOLS, Message, text_after
from umbel.data.reader import common_length
from umbel.episodes.call_syntax import CallSyntax
from umbel.episodes.lark import Lark, either
from umbel.episodes.turn_format import TurnFormat
from umbel.generation.grammar import Grammar, grammar_vocabulary

_CACHED_GRAMMARS = 64
_TAIL_IDS = 16  # enough to hold a thinking tag and the line breaks after it


@dataclass(frozen=True)
class Constraint:
    """The forms that a reply may take after any reasoning: calls to the given tools, or JSON that matches a schema.

    Attributes:
        tools: The tools that the reply may call, in the format of OpenAI's chat completions API.
        schema: The JSON schema of a reply without calls. If it is None, the reply must call a tool.
        is_parallel: Whether the reply may have several calls.
    """

    tools: tuple[dict[str, Any], ...] = ()
    schema: dict[str, Any] | None = None
    is_parallel: bool = True


class ReplyGrammars:
    """The compiler of constraints for one chat template. Reasoning may precede the constrained text."""

    def __init__(self, turns: TurnFormat) -> None:
        self._template = template = turns.template
        self._text = template.text
        self._vocabulary = grammar_vocabulary(template.tokenizer)
        self._compiled = lru_cache(_CACHED_GRAMMARS)(self._compile)
        self._before_answer, found, self._after_answer = self._turn(ANSWERING).partition(ANSWER)
        if not found:
            raise ValueError("A reply can follow a grammar only if the chat template ends a turn with a special token.")
        prompt = template.probe(ASKING, add_generation_prompt=True)
        if template.thinking_tags and prompt.rstrip().endswith(template.thinking_tags[0]):
            prompt += template.thinking_tags[1]
        reply, prefix = (
            self._text.encode(each, None) for each in (f"{self._before_answer}{{}}{self._after_answer}", prompt)
        )
        if turns.parse(reply, prefix, None)["content"].strip() != "{}":
            raise ValueError("This chat template's replies cannot be parsed. Set `response_template` on the tokenizer.")
        self._thinking = template.thinking_tags
        before, found, after = self._turn({**ANSWERING, "reasoning_content": THOUGHT}).partition(THOUGHT)
        if found and not self._thinking:  # gpt-oss reasons in a message of its own
            self._thinking = before, after.partition(ANSWER)[0].removesuffix(self._before_answer)

    def compile(self, prompt: Any, constraint: Constraint) -> Grammar:
        """Return the grammar of a reply to the ids `prompt`, which may have opened or closed the reasoning."""
        tail = self._text.decode(list(map(int, prompt[-_TAIL_IDS:]))).rstrip()
        is_open, is_closed = map(tail.endswith, tags) if (tags := self._template.thinking_tags) else (False, False)
        return self._compiled(
            json.dumps([constraint.tools, constraint.schema]), constraint.is_parallel, is_open, is_closed
        )

    def _compile(self, forms: str, is_parallel: bool, is_open: bool, is_closed: bool) -> Grammar:
        lark, (tools, schema) = Lark(self._text), json.loads(forms)
        choices = [self._calls.calls(lark, tools, is_parallel)] if tools else []
        if schema is not None:
            choices.append(
                f"{lark.literal(self._before_answer)} {lark.json(schema)} {lark.literal(self._after_answer)}"
            )
        start = either(choices)
        if self._thinking:
            start = f'"\\n"? "\\n"? {start}'
        if self._thinking and not is_closed:
            opening, thought = lark.literal(self._thinking[0]), lark.text_until(self._thinking[1])
            start = f"{thought} {start}" if is_open else f'("\\n"? {opening} {thought})? {start}'
        return Grammar(lark.source(start), self._vocabulary)

    @cached_property
    def _calls(self) -> CallSyntax:
        return CallSyntax(self._turn, self._text)

    def _turn(self, message: Message) -> str:
        """Return the text of a first reply, from after any reasoning block through its stop token."""
        template = self._template
        prompt = template.probe(ASKING, tools=TOOLS, add_generation_prompt=True)
        text = template.probe(ASKING, message, tools=TOOLS)
        prompt_pieces, pieces = (self._text.pieces(text_after(each, QUESTION)) for each in (prompt, text))
        text = "".join(pieces[common_length(prompt_pieces, pieces) :])
        if template.thinking_tags:
            text = text.rpartition(template.thinking_tags[1])[2].lstrip("\n")
        # GLM has no end-of-turn token. It stops at the token that opens the next message.
        text += template.call_end if message.get("tool_calls") else template.text_end
        ends = [text.index(stop) + len(stop) for stop in template.stops if stop in text]
        return text[: min(ends, default=0)]
