"""Replies under a grammar: they are valid in every template's syntax, and train on a softmax over the allowed ids."""

import json
import random

import jsonschema
import numpy as np
import pytest

from benchmarks.robustness.templates import Game
from tests.support.chats import FAMILIES, chat_tokenizer, turn_format
from umbel.data.probe_messages import TOOLS
from umbel.episodes.grammars import Constraint, ReplyGrammars

WITH_TOOLS = [family for family in FAMILIES if family != "plain"]
QUESTION = [{"role": "user", "content": "Where?"}]
PLACE = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"], "additionalProperties": False}
SEARCH = {
    "type": "object",
    "properties": {
        "query": {"type": "string"},
        "limit": {"type": "integer", "minimum": 1, "maximum": 20},
        "order": {"enum": ["new", "old", 3]},
        "near": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
        "code": {"type": "string", "pattern": "^[a-c]/\\d$"},
        "tag": {"type": "string", "minLength": 2, "maxLength": 3},
        "flags": {"type": "array", "items": {"type": "boolean"}, "maxItems": 2},
    },
    "required": ["limit", "tag"],
    "$defs": {"Place": PLACE},
}
SCHEMAS = {"search": SEARCH, "search_all": PLACE, "stop": {"type": "object", "properties": {}}}
OFFERED = tuple(
    {"type": "function", "function": {"name": n, "description": "", "parameters": s}} for n, s in SCHEMAS.items()
)


class Walker:
    """Writes replies by choosing among the allowed tokens at random, with a liking for those that end a value."""

    def __init__(self, tokenizer, **options):
        self.tokenizer, self.format = tokenizer, turn_format(tokenizer, **options)
        self.grammars = ReplyGrammars(self.format)
        self.prompt = tokenizer.apply_chat_template(QUESTION, tools=TOOLS, add_generation_prompt=True, **options)[
            "input_ids"
        ]
        self.liked = {*tokenizer.added_tokens_decoder, *self.encode('"}],\n<')}

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def reply(self, constraint, draw):
        state, ids = self.grammars.compile(self.prompt, constraint).matcher().state, []
        while not ids or ids[-1] not in self.format.stop_ids:
            allowed = np.flatnonzero(np.unpackbits(np.frombuffer(state.compute_bitmask(), np.uint8), bitorder="little"))
            liked = [each for each in allowed if each in self.liked]
            new = [int(draw.choice(liked if liked and draw.random() < 0.3 else allowed))]
            if len(allowed) > 100 and draw.random() < 0.2:  # raw text that only a long delimiter ends
                closing = self.encode(draw.choice(["\n</parameter>\n", "<|end|><|start|>assistant"]))
                new = closing if state.validate_tokens(closing) == len(closing) else new
            assert state.consume_tokens(new) and len(ids) < 5000, self.tokenizer.decode(ids)
            ids += new
        return self.format.parse(ids, self.prompt, list(constraint.tools)), self.tokenizer.decode(ids)

    def accepts(self, constraint, text):
        return self.grammars.compile(self.prompt, constraint).matcher().state.consume_tokens(self.encode(text))


def assert_valid(walker, constraint, count):
    draw, seen = random.Random(0), []
    for _ in range(count):
        message, text = walker.reply(constraint, draw)
        calls = [each["function"] for each in message.get("tool_calls", ())]
        for call in calls:
            jsonschema.validate(call["arguments"], SCHEMAS[call["name"]] | {"additionalProperties": False})
        if not calls:
            assert constraint.schema is not None, text
            jsonschema.validate(json.loads(message["content"]), constraint.schema)
        seen.append(tuple(call["name"] for call in calls))
    return seen


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_every_text_of_a_grammar_parses_to_valid_calls_or_valid_json(family):
    walker = Walker(chat_tokenizer(family))
    required = assert_valid(walker, Constraint(OFFERED), 25)
    assert {name for names in required for name in names} == SCHEMAS.keys()
    assert (max(map(len, required)) > 1) == (family not in ("llama", "gpt-oss"))
    assert set(assert_valid(walker, Constraint(OFFERED[:1], is_parallel=False), 5)) == {("search",)}
    assert set(assert_valid(walker, Constraint(OFFERED[1:2], SEARCH, False), 12)) == {(), ("search_all",)}


@pytest.mark.parametrize("prefix_space", ["first", "always"])
def test_a_sentencepiece_vocabulary(prefix_space):
    assert_valid(Walker(chat_tokenizer("hermes", prefix_space)), Constraint(OFFERED, PLACE), 10)


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_a_grammar_accepts_what_the_template_writes(family):
    tokenizer, calls = chat_tokenizer(family), [{"limit": 3, "tag": "a<b"}, {"limit": 12, "order": "old", "tag": "ab"}]
    calls = calls[: 1 if family in ("llama", "gpt-oss") else 2]
    game = Game(tokenizer, with_tools=True)
    turn = {"role": "assistant", "content": "", "reasoning_content": "I must look." * game.thinks}
    turn["tool_calls"] = [{"type": "function", "function": {"name": "search", "arguments": each}} for each in calls]
    written = game.written(turn, [{"role": "tool", "name": "search", "content": ""}] * len(calls))
    text = tokenizer.decode(written).replace("'", '"').replace("call00001", "call00000" if family == "mistral" else "")
    walker = Walker(tokenizer)
    assert walker.accepts(Constraint(OFFERED), text), text
    assert not walker.accepts(Constraint(OFFERED), text.replace("3", "30"))


def test_reasoning_comes_first_unless_the_prompt_has_closed_it():
    constraint, answer = Constraint(schema=PLACE), '{"x": 1}<|im_end|>'
    optional, opened = Walker(chat_tokenizer("thinking")), Walker(chat_tokenizer("qwen-xml"))
    closed = Walker(chat_tokenizer("thinking"), enable_thinking=False)
    texts = answer, f"<think>\nhm\n</think>\n\n{answer}", f"hm\n</think>\n\n{answer}"
    verdicts = [[each.accepts(constraint, text) for text in texts] for each in (optional, opened, closed)]
    assert verdicts == [[True, True, False], [False, False, True], [True, False, False]]


def test_a_schema_that_cannot_be_enforced_is_refused_unless_it_describes_a_tool_that_is_not_strict():
    walker, schema = Walker(chat_tokenizer()), {"properties": {"a": {"type": "array", "uniqueItems": True}}}
    function = {"name": "f", "parameters": schema}
    for constraint in (Constraint(schema=schema), Constraint(({"function": function | {"strict": True}},))):
        with pytest.raises(ValueError, match=r"cannot be enforced.*uniqueItems"):
            walker.grammars.compile(walker.prompt, constraint)
    assert walker.accepts(Constraint(({"function": function},)), '<tool_call>\n{"name": "f", "arguments": {"a": [1, 1]')


def offering(properties, name="f"):
    return Constraint(({"function": {"name": name, "parameters": {"type": "object", "properties": properties}}},))


@pytest.mark.parametrize("family", ["hermes", "qwen-xml"])
@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"type": ["integer", "array"], "nullable": True}, [1, None], True),  # an optional argument in smolagents
        ({"type": "string", "nullable": True, "enum": ["a"]}, ["a", None], "ab"),
        ({"$ref": "#/properties/a"}, [True], 1),  # a repeated and a recursive type in Zod
        ({"$ref": "#"}, [{"b": {"a": True}}], {"a": 1}),
        ({"type": "string", "pattern": r"^\d\$"}, ["1$", "1$a"], "1"),
        ({"type": "string", "pattern": r"^(?!\.)\w+\b", "maxLength": 2}, ["ab"], "abc"),
    ],
)
def test_schemas_as_frameworks_write_them(family, schema, valid, invalid):
    walker, constraint = Walker(chat_tokenizer(family)), offering({"a": {"type": "boolean"}, "b": schema})

    def accepts(value):
        turn = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"b": value}}}]}
        text = walker.tokenizer.apply_chat_template([*QUESTION, turn | {"content": ""}], tokenize=False)
        return walker.accepts(constraint, "</think>" * (family != "hermes") + text[text.index("<tool_call>") : -1])

    assert all(map(accepts, valid)) and not accepts(invalid)


@pytest.mark.parametrize(
    ("family", "name", "count", "message"),
    [
        ("hermes", 'a"b', 1, "tool name"),
        ("hermes", "", 1, "tool name"),
        ("hermes", "f", 600, "256 arguments"),
        ("qwen-xml", "f", 600, "256 arguments"),
    ],
)
def test_a_tool_that_could_not_be_called_is_refused_before_sampling(family, name, count, message):
    walker = Walker(chat_tokenizer(family))
    with pytest.raises(ValueError, match=message):
        walker.grammars.compile(walker.prompt, offering({f"p{n}": {"type": "boolean"} for n in range(count)}, name))
