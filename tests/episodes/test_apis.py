"""The three APIs of the harness endpoint. tests/frameworks has the tests that need Anthropic's client."""

import base64
import json

import aiohttp
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.agents import asking, assert_one_step_matches, by_argument, played
from umbel.episodes import endpoint
from umbel.episodes.apis.base import ChatAnswer, RequestError
from umbel.episodes.apis.chat_completions import ChatCompletions
from umbel.episodes.apis.messages import Messages
from umbel.episodes.apis.responses import Responses
from umbel.episodes.grammars import Constraint

HTTP = openai.DefaultAsyncHttpxClient(trust_env=False)
HI = [{"role": "user", "content": "hi"}]
SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2, 3]}}, "required": ["n"]}
PEEK, ADD = (
    {"type": "function", "function": {"name": name, "description": "A.", "parameters": SCHEMA}}
    for name in ("peek", "add")
)
BODIES = {
    ChatCompletions: {"messages": HI, "tools": [PEEK, ADD]},
    Responses: {"input": "hi", "tools": [{"type": "function"} | each["function"] for each in (PEEK, ADD)]},
    Messages: {
        "messages": HI,
        "tools": [{"name": name, "description": "A.", "input_schema": SCHEMA} for name in ("peek", "add")],
    },
}
ROUTES = {ChatCompletions: "chat/completions", Responses: "responses", Messages: "v1/messages"}


def read(api, **fields):
    return api().read(BODIES[api] | fields, lambda url: base64.b64decode(url.partition(",")[2]))


def test_one_conversation_reads_alike_in_each_api():
    url, text = "data:image/png;base64,aW1n", {"type": "text", "text": "see"}
    calls = [{"id": name, "name": name, "arguments": '{"n": 1}'} for name in ("peek", "add")]
    chat = [
        {"role": "system", "content": "rules"},
        {"role": "user", "content": [text, {"type": "image_url", "image_url": {"url": url}}]},
        {"role": "assistant", "reasoning": "hm", "content": "so", "tool_calls": [c | {"function": c} for c in calls]},
        {"role": "tool", "tool_call_id": "peek", "content": "a"},
        {"role": "tool", "tool_call_id": "add", "content": "see"},
        *HI,
    ]
    items = [
        {"role": "user", "content": [text | {"type": "input_text"}, {"type": "input_image", "image_url": url}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}]},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "so"}]},
        *(each | {"type": "function_call", "id": "fc", "call_id": each["id"]} for each in calls),
        {"type": "function_call_output", "call_id": "add", "output": [text | {"type": "input_text"}]},
        {"type": "function_call_output", "call_id": "peek", "output": "a"},
        *HI,
    ]
    turn = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "so"}]
    turn += [{"type": "tool_use", "id": each["id"], "name": each["name"], "input": {"n": 1}} for each in calls]
    results = [{"type": "tool_result", "tool_use_id": i, "content": c} for i, c in (("add", [text]), ("peek", "a"))]
    blocks = [
        {"role": "user", "content": [text, {"type": "image", "source": {"type": "base64", "data": "aW1n"}}]},
        {"role": "assistant", "content": turn},
        {"role": "user", "content": [*results, {"type": "text", "text": "hi", "cache_control": {}}]},
    ]
    expected = read(ChatCompletions, messages=chat, max_tokens=9, top_p=1)
    assert expected.messages[1]["content"][1]["image"] == b"img" and expected.ignored == {"top_p"}
    assert read(Responses, input=items, instructions="rules", max_output_tokens=9, top_p=1, include=[]) == expected
    assert read(Messages, messages=blocks, system=[text | {"text": "rules"}], max_tokens=9, top_p=1) == expected


ONLY_ADD = {"mode": "required", "tools": [{"type": "function", "function": {"name": "add"}}]}
FLAT_ADD, FORMAT = {"type": "function", "name": "add"}, {"type": "json_schema", "schema": SCHEMA}
CONSTRAINTS = [
    (ChatCompletions, {"tool_choice": "auto", "response_format": {"type": "text"}}, None),
    (ChatCompletions, {"tool_choice": "required"}, Constraint((PEEK, ADD))),
    (ChatCompletions, {"tool_choice": ADD}, Constraint((ADD,), None, False)),
    (ChatCompletions, {"tool_choice": {"type": "allowed_tools", "allowed_tools": ONLY_ADD}}, Constraint((ADD,))),
    (ChatCompletions, {"response_format": {"type": "json_object"}}, Constraint((PEEK, ADD), {"type": "object"})),
    (
        ChatCompletions,
        {"tool_choice": "none", "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
        Constraint((), SCHEMA),
    ),
    (Responses, {"tool_choice": "required", "parallel_tool_calls": False}, Constraint((PEEK, ADD), None, False)),
    (Responses, {"tool_choice": FLAT_ADD, "text": {"format": FORMAT}}, Constraint((ADD,), None, False)),
    (
        Responses,
        {"tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [FLAT_ADD]}, "text": {"format": FORMAT}},
        Constraint((ADD,), SCHEMA),
    ),
    (
        Messages,
        {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        Constraint((PEEK, ADD), None, False),
    ),
    (Messages, {"tool_choice": {"type": "tool", "name": "add"}}, Constraint((ADD,), None, False)),
    (Messages, {"output_config": {"format": FORMAT}}, Constraint((PEEK, ADD), SCHEMA)),
    (Messages, {"tool_choice": {"type": "none"}, "output_format": FORMAT}, Constraint((), SCHEMA)),
]


@pytest.mark.parametrize(("api", "fields", "constraint"), CONSTRAINTS)
def test_a_tool_choice_and_a_format_become_a_constraint(api, fields, constraint):
    request = read(api, **fields)
    assert (request.constraint, request.tools, request.ignored) == (constraint, [PEEK, ADD], set())


def test_a_free_reply_is_shown_only_the_allowed_tools_and_its_limit_of_one_call_is_reported():
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [FLAT_ADD]}
    request = read(Responses, tool_choice=choice, parallel_tool_calls=False)
    assert (request.constraint, request.tools, request.ignored) == (None, [ADD], {"parallel_tool_calls"})


def with_part(part):
    return [{"role": "user", "content": [part]}]


@pytest.mark.parametrize(
    ("api", "fields", "words"),
    [
        (ChatCompletions, {"tool_choice": {"type": "function", "function": {"name": "x"}}}, "not in `tools`"),
        (ChatCompletions, {"response_format": {"type": "json_schema"}}, "with a `schema`"),
        (Responses, {"tools": [{"type": "web_search"}]}, "built-in tool type 'web_search'"),
        (Responses, {"previous_response_id": "resp_1"}, "own episode"),
        (Responses, {"input": [{"type": "computer_call"}]}, "item type"),
        (Responses, {"input": with_part({"type": "input_image", "image_url": "a.png"})}, "Nothing is fetched"),
        (Responses, {"background": True}, "`background` can only be false"),
        (Responses, {"conversation": "c"}, "`conversation` is not supported"),
        (Responses, {"include": ["message.output_text.logprobs"]}, "log-probabilities"),
        (Messages, {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "built-in tool type"),
        (Messages, {"messages": [*HI, {"role": "assistant", "content": "{"}]}, "prefilled"),
        (Messages, {"messages": with_part({"type": "image", "source": {"type": "url"}})}, "Nothing is fetched"),
        (Messages, {"tool_choice": {"type": "any"}, "tools": []}, "offers no tool"),
    ],
)
def test_what_is_not_supported_is_refused(api, fields, words):
    with pytest.raises(RequestError, match=words):
        read(api, **fields)


WORDS = ["type", "role", "content", "name", "text", "format", "tools", "mode", "id", "source", "user", "assistant"]
WORDS += ["function", "function_call", "reasoning", "item_reference", "allowed_tools", "tool_use", "tool_result"]
VALUES = st.recursive(
    st.sampled_from([*WORDS, None, 1, True]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=3),
    max_leaves=8,
)
FIELDS = ["messages", "input", "instructions", "system", "tools", "tool_choice", "text", "thinking", "output_config"]


@given(VALUES)
def test_a_malformed_field_is_refused_and_never_an_internal_error(value):
    for api, name in ((api, name) for api in BODIES for name in [*FIELDS, "previous_response_id", "thread"]):
        for each in (value, [value], with_part(value)):
            try:
                request = read(api, **{name: each})
            except RequestError:
                continue
            assert request.messages and all(isinstance(m["content"], str | list) for m in request.messages)


def sent_back(api, response):
    if api is Responses:
        return {"input": [*HI, *response["output"], *HI]}
    return {"messages": [*HI, response if api is Messages else response["choices"][0]["message"], *HI]}


CALLS = st.lists(st.dictionaries(st.text(), st.text() | st.integers(), max_size=2), max_size=2)
EVENT = TypeAdapter(ResponseStreamEvent)


@given(st.sampled_from(["", "hm"]), st.text(), CALLS, st.booleans())
def test_a_reply_that_is_sent_back_reads_as_it_was_written(reasoning, text, calls, is_finished):
    message = {"role": "assistant", "content": text} | ({"reasoning_content": reasoning} if reasoning else {})
    if calls:
        message["tool_calls"] = [{"type": "function", "function": {"name": "add", "arguments": a}} for a in calls]
    answer = ChatAnswer(message, is_finished, 3, 2)
    for api, body in BODIES.items():
        response = api().write(body | {"thinking": {"type": "adaptive"}}, answer)
        assert read(api, **sent_back(api, response)).messages == [*HI, message, *HI]

    response = Responses().write({"input": "hi"}, answer)
    events = [EVENT.validate_json(each.partition("data: ")[2]) for each in Responses().stream({}, response)]
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert events[-1].response == Response.model_validate(response)
    assert events[-1].type == ("response.completed" if is_finished else "response.incomplete")
    assert "".join(getattr(each, "delta", "") for each in events) == reasoning + text + "".join(map(json.dumps, calls))


def test_a_thread_keeps_its_history_system_prompt_and_tools():
    api, body, reply = Messages(), BODIES[Messages] | {"system": "rules"}, {"role": "assistant", "content": "so"}
    sent = body | {"thread": {"type": "create"}}
    for _ in range(2):
        name = api.write(sent, ChatAnswer(reply, True, 1, 1))["id"]
        sent = {"messages": HI, "thread": {"type": "continue", "previous_message_id": name}}
    assert api.read(sent, None) == read(Messages, system="rules", messages=[*HI, reply, *HI, reply, *HI])
    with pytest.raises(RequestError, match="own episode"):
        Messages().read(sent, None)


def test_thinking_is_returned_only_to_a_client_that_asks_for_it():
    answer = ChatAnswer({"role": "assistant", "content": "so", "reasoning_content": "hm"}, True, 1, 1)
    assert Messages().write({}, answer)["content"] == [{"type": "text", "text": "so"}]


@pytest.mark.parametrize("history", ["streamed", "previous", "references"])
def test_the_responses_api_continues_one_sequence(history):
    async def looking_up(row, base_url):
        client = openai.AsyncOpenAI(base_url=base_url, api_key="any", http_client=HTTP)
        items, options = row["prompt"], {"model": "policy", "tools": BODIES[Responses]["tools"]}
        results = iter(["more", "over"])
        while True:
            if history == "streamed":
                async with client.responses.stream(input=items, **options) as stream:
                    response = await stream.get_final_response()
            else:
                response = await client.responses.create(input=items, **options)
            if (result := next(results, None)) is None:
                return response.output_text == "ok"
            new = [{"type": "function_call_output", "call_id": e.call_id, "output": result} for e in response.output]
            if history == "previous":
                items, options["previous_response_id"] = new, response.id
            else:
                references = [{"type": "item_reference", "id": each.id} for each in response.output]
                items = [*items, *(references if history == "references" else response.output), *new]

    samples, trainer = played(asking("both"), by_argument, harness=looking_up, per_device_train_batch_size=4)
    for sample in samples:
        chat = sample.prompt.row["prompt"] + sample.transcript.messages
        whole = trainer.processing_class.apply_chat_template(chat, tools=[PEEK, ADD])["input_ids"]
        assert [*sample.prompt.ids, *sample.completion.ids] == whole[:-1] and sample.rewards[1] == 1
    assert_one_step_matches(trainer)


async def post(url, body):
    async with aiohttp.ClientSession() as session, session.post(url, json=body) as response:
        return response.status, await response.json()


def test_errors_have_the_form_that_each_client_expects(monkeypatch):
    answers = {}

    async def probing(row, base_url):
        for api in [] if answers else ROUTES:
            url, field = f"{base_url}/{ROUTES[api]}", "input" if api is Responses else "messages"
            answers[api] = [
                await post(url, {field: [{"role": "user", "content": "x" * 2000}], "stream": True}),
                await post(url.replace("/v1", "x/v1", 1), BODIES[api]),
                await post(f"{url}/count_tokens", BODIES[api]),
                await post(url, {field: "x" * 5000}),
            ]
        await post(f"{base_url}/messages", {"messages": HI})
        return 0

    monkeypatch.setattr(endpoint, "MAX_BODY_BYTES", 4000)
    played([{}, {}], harness=probing, harness_concurrency=1)
    for api, errors in answers.items():
        assert [status for status, _ in errors] == [400, 401, 404, 413]
        assert "prompt is too long" in errors[0][1]["error"]["message"]
        if api is Messages:
            kinds = ["invalid_request_error", "authentication_error", "not_found_error", "request_too_large"]
            assert [(body["type"], body["error"]["type"]) for _, body in errors] == [("error", k) for k in kinds]
        else:
            codes = ["context_length_exceeded", "invalid_api_key", "not_found", "request_too_large"]
            assert [body["error"]["code"] for _, body in errors] == codes


def test_a_refused_schema_or_route_records_nothing_and_is_not_the_policys_fault():
    async def demanding(row, base_url):
        _, first = await post(f"{base_url}/messages", {"messages": HI})
        output = {"format": {"type": "json_schema", "schema": {"type": "no such type"}}}
        body = {"messages": [*HI, first, *HI], "output_config": output}
        assert (await post(f"{base_url}/{row['route']}", body))[0] == row["status"]
        raise KeyError("refused")

    async def mixed(row, base_url):
        return await demanding(row, base_url) if row else (await post(f"{base_url}/responses", {"input": "hi"}))[0]

    rows = [{"route": "messages", "status": 400}, {"route": "embeddings", "status": 404}, {}]
    samples, _ = played(rows, harness=mixed, per_device_train_batch_size=12)
    for transcript in (each.transcript for each in samples if "route" in each.prompt.row):
        assert (transcript.ending, len(transcript.messages)) == ("crashed", 1) and "KeyError" in transcript.error


def test_the_messages_api_reports_why_a_turn_ended():
    seen = []

    async def limited(row, base_url):
        for fields in ({"max_tokens": 2}, {"stop_sequences": ["x", "ll"]}, {}):
            _, reply = await post(f"{base_url}/v1/messages", BODIES[Messages] | fields)
            seen.append((reply["stop_reason"], reply["stop_sequence"], reply["content"][0]["text"]))
        return 0

    played([{}, {}], harness=limited)
    assert {("max_tokens", None, "he"), ("stop_sequence", "ll", "he"), ("end_turn", None, "hello")} <= set(seen)
