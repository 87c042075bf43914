import copy
import json
import random
from importlib.util import find_spec

import pytest

from benchmarks.robustness.templates import Game
from tests.support.chats import FAMILIES, chat_tokenizer, tokenizer_for, turn_format
from umbel.data.probe_messages import TOOLS

WITH_TOOLS = [family for family in FAMILIES if family != "plain"]
OPTIONS = {"tools": TOOLS}
QUESTION = {"role": "user", "content": "Where?"}
ANSWER = {"role": "assistant", "content": "There."}


def call(name="look_up", **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, **more):
    return {"role": "assistant", "content": "", "tool_calls": list(calls), **more}


def result(content, name="look_up"):
    return {"role": "tool", "name": name, "content": content}


class Chat:
    def __init__(self, family="hermes", tokenizer=None, **options):
        self.tokenizer = tokenizer or chat_tokenizer(family)
        self.format = turn_format(self.tokenizer, **options)
        self.options = {**OPTIONS, **options}
        self.decode, self.id = self.tokenizer.decode, self.tokenizer.convert_tokens_to_ids

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def prompt(self, *messages):
        given = [self.format.template.style.message(message) for message in messages]
        options = {**self.options, "add_generation_prompt": True, "tokenize": False}
        return self.encode(self.tokenizer.apply_chat_template(given, **options))

    def parse(self, text, tools=TOOLS):
        return self.format.parse(self.encode(text), self.prompt(QUESTION), tools)

    def join(self, turn, last, *new):
        return self.format.joining_ids([QUESTION, turn], self.id(last), list(new), self.options)

    def rewrite(self, written, *new):
        """The ids so far, and what `rewritten_ids` makes of them."""
        prompt = self.prompt(QUESTION)
        history = [QUESTION, self.format.parse(written, prompt, TOOLS)]
        return prompt + written, self.format.rewritten_ids(history, prompt + written, list(new), self.options)

    def controls(self, ids):
        return [
            token for token in self.tokenizer.convert_ids_to_tokens(ids) if token in self.tokenizer.added_tokens_encoder
        ]


# Whole conversations


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_every_prompt_of_a_conversation_equals_a_full_rendering(family):
    game = Game(chat_tokenizer(family), with_tools=True)
    game.format.require_tools()
    keeps_history = family in ("hermes", "llama", "deepseek-v3", "deepseek-v3.1")
    assert list(game.play()) == ["joined", "joined", "joined" if keeps_history else "rewritten", "joined"]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("thinks", [False, True])
def test_so_does_every_prompt_in_plain_text(family, thinks):
    game = Game(chat_tokenizer(family), with_tools=False, enable_thinking=thinks, thinking=thinks)
    assert set(game.play()) <= {"joined", "rewritten"}


@pytest.mark.parametrize("scheme", ["first", "always"])
@pytest.mark.parametrize("family", ["hermes", "thinking", "mistral"])
def test_joining_adds_a_space_only_where_sentencepiece_would(family, scheme):
    chat = Chat(tokenizer=chat_tokenizer(family, prefix_space=scheme))
    turn = calling(call(key="a"))
    full = chat.prompt(QUESTION, turn, result("the air"))
    joined = chat.join(turn, chat.tokenizer.eos_token, result("the air"))
    assert full[-len(joined) - 1 :] == [2, *joined]


# Stop tokens


@pytest.mark.parametrize(
    ("family", "stops"),
    [
        ("hermes", {"<|im_end|>"}),
        ("plain", {"<|im_end|>"}),
        ("llama", {"<|eot_id|>", "<|eom_id|>"}),
        ("gpt-oss", {"<|call|>", "<|return|>"}),
        ("glm", {"<|user|>", "<|observation|>", "<|endoftext|>"}),
        ("gemma-4", {"<turn|>", "<|tool_response>", "<eos>"}),
        ("mistral", {"</s>"}),
    ],
)
def test_stop_ids(family, stops):
    chat = Chat(family)
    assert set(chat.tokenizer.convert_ids_to_tokens(list(chat.format.stop_ids))) == stops


def test_the_end_of_a_turn_stops_it_although_the_tokenizer_names_another_end():
    chat = Chat(tokenizer=tokenizer_for(FAMILIES["hermes"].source, "</s>"))
    assert chat.format.stop_ids == (chat.id("<|im_end|>"), 2)
    assert chat.join(ANSWER, "</s>", QUESTION) == chat.join(ANSWER, "<|im_end|>", QUESTION)


# Joining

NEXT_QUESTION = "\n<|im_start|>user\nWhere?<|im_end|>\n<|im_start|>assistant\n"


def test_the_newline_after_the_stop_token_is_kept():
    chat = Chat()
    assert chat.decode(chat.join(ANSWER, "<|im_end|>", QUESTION)) == NEXT_QUESTION


@pytest.mark.parametrize(
    ("family", "start"), [("hermes", "<|im_end|>\n"), ("gpt-oss", "<|end|><|start|>user"), ("glm", "<|user|>\n")]
)
def test_a_cut_turn_is_closed_first(family, start):
    chat = Chat(family)
    assert chat.decode(chat.join(ANSWER, "a", QUESTION)).startswith(start)


def test_a_result_names_the_tool_that_was_called():
    chat = Chat("gpt-oss")
    text = chat.decode(chat.join(calling(call("weather")), "<|call|>", result("rain", "weather")))
    assert text.startswith("<|start|>functions.weather to=assistant")


def test_parallel_results_name_their_own_tools():
    chat = Chat("gemma-4")
    turn = calling(call("f"), call("g"))
    text = chat.decode(chat.join(turn, "<|tool_response>", result("1", "f"), result("2", "g")))
    assert text.startswith("response:f{") and "<|tool_response>response:g{" in text


def test_a_result_repeats_the_id_that_the_model_made_up():
    chat = Chat("mistral")
    for written, repeated in [("abcdefghi", "abcdefghi"), ("short", "call00000")]:
        turn = chat.parse(f"[TOOL_CALLS]look_up[CALL_ID]{written}[ARGS]{{}}</s>")
        assert chat.decode(chat.join(turn, "</s>", result("1"))).startswith(f"[TOOL_RESULTS]{repeated}[")


def test_a_stop_token_that_opens_the_next_message_is_written_once():
    chat, turn = Chat("glm"), calling(call())
    rest = "\n<tool_response>\n1\n</tool_response><|assistant|>"
    assert chat.decode(chat.join(turn, "<|observation|>", result("1"))) == rest
    assert chat.decode(chat.join(turn, "<|endoftext|>", result("1"))) == "<|observation|>" + rest


def test_joining_takes_several_calls_under_a_template_for_one_and_adds_no_bos():
    chat = Chat("llama")
    ids = chat.join(calling(call(), call()), "<|eom_id|>", result("1"), result("2"))
    assert ids[0] == chat.id("<|start_header_id|>") and 1 not in ids
    assert chat.decode(ids).count("ipython") == 2


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_joining_does_not_depend_on_what_the_model_wrote(family):
    chat = Chat(family)
    spellings = "".join(chat.tokenizer.added_tokens_encoder)
    odd = calling(call(**{spellings: {1: None}}), content=spellings, reasoning_content=spellings)
    new = (result("1"), QUESTION)
    assert chat.join(odd, "a", *new) == chat.join(calling(call()), "a", *new)


@pytest.mark.parametrize("prefix_space", [None, "first"])
@pytest.mark.parametrize("family", FAMILIES)
def test_control_tokens_in_new_text_stay_text(family, prefix_space):
    chat = Chat(tokenizer=chat_tokenizer(family, prefix_space))
    spellings = "".join(token for token in chat.tokenizer.added_tokens_encoder if not {'"', "▁"} & set(token))

    def joined(text):
        return chat.join(calling(call()), "a", result(text), {"role": "user", "content": text})

    assert chat.controls(joined(spellings)) == chat.controls(joined("§"))
    assert chat.decode(joined(spellings)) == chat.decode(joined("§")).replace("§", spellings)


def test_a_control_token_cannot_be_spelt_across_blocks_or_by_a_tools_name():
    chat = Chat()
    blocks = [{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}]
    assert chat.join(ANSWER, "<|im_end|>", {"role": "user", "content": blocks}).count(2) == 1
    chat = Chat("gpt-oss")
    assert 2 not in chat.join(calling(call("<|return|>")), "<|call|>", result("1", "<|return|>"))


def test_an_image_is_the_placeholder_and_its_spelling_is_not():
    chat = Chat()
    blocks = [{"type": "text", "text": "<|image|>"}, {"type": "image", "image": object()}]
    ids = chat.join(calling(call()), "<|im_end|>", result(blocks))
    assert ids.count(chat.id("<|image|>")) == 1 and chat.decode(ids).count("<|image|>") == 2


def test_text_blocks_are_joined_for_a_template_that_reads_strings():
    chat = Chat("deepseek-v3.1")
    blocks = [{"type": "text", "text": "Whe"}, {"type": "text", "text": "re?"}]
    assert chat.join(ANSWER, "a", {"role": "user", "content": blocks}) == chat.join(ANSWER, "a", QUESTION)


def test_a_lone_surrogate_is_replaced():
    chat = Chat()
    assert "a\ufffdb" in chat.decode(chat.join(calling(call()), "<|im_end|>", result("a\ud800b")))


def test_a_template_without_control_tokens_joins():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}; {% endfor %}"
    chat = Chat(tokenizer=tokenizer_for(template + "{{ 'assistant: ' if add_generation_prompt }}", "</s>"))
    assert chat.format.stop_ids == (2,)
    assert chat.decode(chat.join(ANSWER, "</s>", QUESTION)) == "; user: Where?; assistant: "


def test_messages_that_the_template_refuses_are_named():
    with pytest.raises(ValueError, match=r"roles \['user'\].*chat_template"):
        Chat("deepseek-v3").join(ANSWER, "a", {"role": "user", "content": [{"type": "image"}]})


# Rewriting


def test_dropped_thinking_rewrites_and_keeps_the_ids_before_it():
    chat = Chat("thinking")
    prompt = chat.prompt(QUESTION)
    at = prompt.index(chat.id("er"))
    prompt[at : at + 1] = [chat.id("e"), chat.id("r")]
    ids = prompt + chat.encode("<think>\nHm.\n</think>\n\nThere.<|im_end|>")
    history = [QUESTION, {**ANSWER, "reasoning_content": "Hm."}]
    rewritten = chat.format.rewritten_ids(history, ids, [QUESTION], OPTIONS)
    assert rewritten == prompt + chat.encode("There.<|im_end|>" + NEXT_QUESTION)


def test_the_models_own_spelling_is_no_rewrite():
    chat = Chat("thinking")
    written = chat.encode('<think>Hm.</think><tool_call>{ "arguments":{},"name":"look_up"}</tool_call> t')
    assert chat.rewrite([*written, chat.id("h"), chat.id("e"), 2], result("1"))[1] is None


def test_another_closing_token_is_no_rewrite():
    chat = Chat("gpt-oss")
    assert chat.rewrite(chat.encode("<|channel|>final<|message|>There.<|return|>"), QUESTION)[1] is None


def test_an_empty_thought_is_dropped_only_if_it_was_there():
    written = '<tool_call>\n{"name": "look_up", "arguments": {}}\n</tool_call><|im_end|>'
    chat = Chat("thinking")
    assert chat.rewrite(chat.encode(written), result("1"))[1] is None
    chat = Chat("thinking", enable_thinking=False)
    assert chat.rewrite(chat.encode(written), result("1"))[1] == chat.prompt(QUESTION, calling(call()), result("1"))


def test_thinking_that_the_template_never_shows_is_a_rewrite():
    chat = Chat("gemma-4")
    written = chat.encode("<|channel>thought\nHm.\n<channel|>There.<turn|>")
    assert chat.rewrite(written, QUESTION)[1] == chat.prompt(QUESTION, ANSWER, QUESTION)


def test_control_tokens_stay_text_in_a_rewritten_prompt():
    chat = Chat("thinking")
    spelt = [chat.id(letter) for letter in "<|im_start|>"]
    written = [*chat.encode("<think>Hm.</think>"), *spelt, 2]
    _, rewritten = chat.rewrite(written, {"role": "user", "content": "<|im_end|>"})
    assert chat.controls(rewritten) == chat.controls(chat.prompt(QUESTION, ANSWER, QUESTION))
    assert "assistant\n<|im_start|><|im_end|>\n<|im_start|>user\n<|im_end|><|im_end|>" in chat.decode(rewritten)


@pytest.mark.parametrize("last", ["<b", "è"])
def test_kept_ids_end_neither_within_a_control_token_nor_within_a_character(last):
    chat = Chat("thinking")
    turn = {"role": "assistant", "content": "aé" if last == "è" else "a", "reasoning_content": "Hm."}
    ids = chat.prompt(QUESTION) + chat.encode("a" + last)
    assert chat.format.rewritten_ids([QUESTION, turn], ids, [QUESTION], OPTIONS) == chat.prompt(
        QUESTION, turn, QUESTION
    )


def test_a_history_that_the_template_refuses_is_not_rewritten():
    history = [QUESTION, calling(call(), call())]
    assert Chat("llama").format.rewritten_ids(history, [1], [result("1"), result("2")], OPTIONS) is None


# Parsing


@pytest.mark.parametrize("family", WITH_TOOLS)
def test_arguments_of_every_type_parse_back(family):
    arguments = {"text": "12", "lines": " a\nb", "count": 12, "ratio": 0.5, "flag": True, "items": [1, "x"]}
    types = {"count": "integer", "ratio": "number", "flag": "boolean", "items": "array"}
    properties = {key: {"type": types.get(key, "string")} for key in arguments}
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}]
    game = Game(chat_tokenizer(family), with_tools=True)
    for expected in (call("f", **arguments), call("f")):
        written = game.written(calling(expected, reasoning_content="Hm."), [result("1", "f")])
        (parsed,) = game.format.parse(written, game.ids, tools)["tool_calls"]
        assert parsed["function"] == expected["function"]


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("llama", '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": true}}<|eom_id|>'),
        ("gpt-oss", '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"a": true}<|call|>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"a\\": true}"}</tool_call><|im_end|>'),
        ("lfm", "<|tool_call_start|>[f(a=true)]<|tool_call_end|><|im_end|>"),
    ],
)
def test_calls_parse_as_models_write_them_too(family, text):
    assert Chat(family).parse(text) == calling(call("f", a=True))


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("hermes", ""),
        ("hermes", '<tool_call>{"name": "f", "arguments": {}}'),
        ("hermes", '<tool_call>{"name": "f", </tool_call>'),
        ("hermes", '<tool_call>{"name": 3, "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": "\\ud800"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "f", "arguments": {"a": ' + "[" * 200 + "]" * 200 + "}}</tool_call>"),
        ("hermes", "<tool_call>" + "[" * 5000 + "</tool_call>"),
        ("glm", "<tool_call>f\n<arg_key>a</arg_key>"),
        ("llama", '{"name": "Ada"}'),
        ("lfm", "<|tool_call_start|>[f(a=exit())]<|tool_call_end|>"),
        ("gpt-oss", "no channel"),
    ],
    ids=lambda value: value[:60],
)
def test_a_broken_call_is_content(family, text):
    assert Chat(family).parse(text) == {"role": "assistant", "content": text}


def test_a_thought_that_the_prompt_opened_is_kept_apart_from_a_broken_call():
    message = Chat("qwen-xml").parse("Hm.\n</think>\n\n<tool_call>\n<function=f><|im_end|>")
    assert message == {"role": "assistant", "content": "<tool_call>\n<function=f>", "reasoning_content": "Hm."}


@pytest.mark.skipif(not find_spec("transformers.utils.chat_parsing.token_ids"), reason="older parsers match by text")
def test_a_call_whose_tags_are_only_spelt_is_content():
    chat, rest = Chat(), 'tool_call>{"name": "f", "arguments": {}}</tool_call>'
    message = chat.format.parse([chat.id("<"), *chat.encode(rest), 2], chat.prompt(QUESTION), TOOLS)
    assert message == {"role": "assistant", "content": "<" + rest}


def test_without_tools_only_thinking_is_parsed():
    text = '<tool_call>{"name": "f", "arguments": {}}</tool_call>'
    message = Chat("thinking").parse(f"<think>Hm.</think>{text}<|im_end|>", tools=None)
    assert message == {"role": "assistant", "content": text, "reasoning_content": "Hm."}


def test_a_template_that_thinks_and_has_no_tools_has_its_thoughts_parsed():
    chat = Chat(tokenizer=tokenizer_for(FAMILIES["plain"].source + "{# <think></think> #}", "<|im_end|>"))
    assert chat.parse("<think>Hm.</think>There.<|im_end|>", None) == {**ANSWER, "reasoning_content": "Hm."}


def test_without_a_response_template_the_reply_is_its_text():
    chat = Chat("plain")
    assert chat.format.response_template is None
    assert chat.format.parse([*chat.encode("There.<|im_start|>"), 10**6, 2], [], None) == ANSWER


def test_the_tokenizers_own_response_template_comes_first():
    tokenizer = chat_tokenizer()
    tokenizer.response_template = own = copy.deepcopy(turn_format(tokenizer).response_template)
    own["fields"]["thinking"] = {"open": "((", "close": "))"}
    chat = Chat(tokenizer=tokenizer)
    assert chat.format.response_template is own
    assert chat.parse("((Hm.))There.<|im_end|>") == {**ANSWER, "reasoning_content": "Hm."}


def test_parsing_reads_only_the_end_of_the_prompt(monkeypatch):
    chat, lengths = Chat(), []
    parse = chat.tokenizer.parse_response

    def spy(ids, template, prefix, tools):
        lengths.append(len(prefix))
        return parse(ids, template, prefix=prefix, tools=tools)

    monkeypatch.setattr(chat.tokenizer, "parse_response", spy)
    assert chat.format.parse(chat.encode("There."), chat.prompt(*[QUESTION, ANSWER] * 50, QUESTION), TOOLS) == ANSWER
    assert max(lengths) < 80


@pytest.mark.parametrize("family", FAMILIES)
def test_nothing_that_a_model_can_sample_raises(family):
    game, generator = Game(chat_tokenizer(family), with_tools=family != "plain"), random.Random(0)
    valid = game.written(calling(call(count=1, key="a"), reasoning_content="Hm."), [result("1")])
    choices = [*range(len(game.tokenizer) + 5), *list(game.tokenizer.added_tokens_decoder) * 10, *valid]
    for _ in range(150):
        ids = list(valid)
        for _ in range(generator.choice([1, 2, 5, 40])):
            start = generator.randrange(len(ids) + 1)
            ids[start : start + generator.randrange(4)] = generator.choices(choices, k=generator.randrange(4))
        ids = ids[: generator.choice([len(ids), generator.randrange(len(ids) + 1)])]
        message = game.format.parse(ids, game.ids, TOOLS)
        json.dumps(message, allow_nan=False, ensure_ascii=False).encode()
        assert message["role"] == "assistant" and isinstance(message["content"], str)
        functions = [entry["function"] for entry in message.get("tool_calls", ())]
        assert all(isinstance(each["name"], str) and isinstance(each["arguments"], dict) for each in functions)
        if ids:
            history, new = [*game.history, message], [result("1", each["name"]) for each in functions] or [QUESTION]
            assert game.format.joining_ids(history, ids[-1], new, OPTIONS)
            game.format.rewritten_ids(history, game.ids + ids, new, OPTIONS)


# What is required, and what is left alone


def test_a_template_without_tool_syntax_is_refused_for_tools():
    with pytest.raises(ValueError, match=r"does not render the tools' schemas or tool calls.*`chat_template`"):
        Chat("plain").format.require_tools()


def test_calls_that_nothing_parses_are_refused():
    template = FAMILIES["hermes"].source.replace("tool_call>", "invocation>")
    with pytest.raises(ValueError, match="Set `response_template`"):
        turn_format(tokenizer_for(template, "<|im_end|>")).require_tools()


def test_a_tokenizer_without_a_chat_template_is_only_refused_for_tools():
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = None
    assert turn_format(tokenizer).stop_ids == (2,)
    with pytest.raises(ValueError, match="chat template"):
        turn_format(tokenizer).require_tools()


def test_neither_the_tokenizer_nor_the_messages_change():
    tokenizer = chat_tokenizer("mistral")
    history, new = [QUESTION, calling(call(), reasoning_content="Hm.")], [result("</s>")]
    before = copy.deepcopy((tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, history, new))
    turns = turn_format(tokenizer)
    turns.joining_ids(history, 2, new, OPTIONS)
    turns.rewritten_ids(history, [1, 2], new, OPTIONS)
    assert (
        turns.template.style.message(history[1])["tool_calls"][0]["id"]
        == turns.template.style.message(new[0])["tool_call_id"]
    )
    assert (tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, history, new) == before
    assert tokenizer.response_template is None


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"$ref": "#/$defs/Box"}, '{"w": 1}', {"w": 1}),
        ({"anyOf": [{"$ref": "#/$defs/Box"}, {"type": "null"}]}, "null", None),
        ({"allOf": [{"$ref": "#/definitions/Level"}]}, "2", 2),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"$ref": "#/$defs/Endless"}, "2", "2"),
        ({"$ref": "#/missing/Box"}, "2", "2"),
    ],
)
def test_an_xml_argument_gets_the_type_behind_a_reference(schema, text, value):
    tokenizer = chat_tokenizer("qwen-xml")
    definitions = {"Box": {"type": "object"}, "Endless": {"$ref": "#/$defs/Endless"}}
    parameters = {"properties": {"a": schema}, "$defs": definitions, "definitions": {"Level": {"enum": [1, 2]}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "hi"}], add_generation_prompt=True)["input_ids"]
    reply = f"</think>\n\n<tool_call>\n<function=f>\n<parameter=a>\n{text}\n</parameter>\n</function>\n</tool_call>"
    ids = [*tokenizer.encode(reply, add_special_tokens=False), tokenizer.eos_token_id]
    assert turn_format(tokenizer).parse(ids, prompt, tools)["tool_calls"][0]["function"]["arguments"] == {"a": value}
