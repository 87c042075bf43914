"""Each framework drives a training run with its default settings. The plain runs are the examples of the manual."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Literal

import agents
import anthropic
import pydantic_ai
import pytest
import smolagents
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support.agents import assert_one_step_matches, by_argument, played, player, tool
from tests.support.models import allowed_ids
from umbel.episodes.apis.base import ChatAnswer
from umbel.episodes.apis.messages import Messages

PAGE = (Path(__file__).parents[2] / "docs/harnesses.md").read_text()
EXAMPLES = dict(re.findall(r"### (.*)\n\n```python\n((?s:.*?))```", PAGE))
agents.set_trace_processors([])


def peek(n: int) -> str:
    """A."""
    return "over"


async def async_peek(n):
    return "over"


class guess(BaseModel):
    """A."""

    n: Literal[1, 2, 3]


def example(name, look_up):
    names = {"look_up": look_up, "score": lambda row, answer: float(answer == "ok")}
    exec(EXAMPLES[name], names)
    return names["solve"]


def trained(harness, word="peek", rewards=by_argument, **options):
    samples, trainer = played([{"question": word}] * 2, rewards, harness=harness, **options)
    assert_one_step_matches(trainer)
    return samples


def assert_called_and_answered(samples):
    for sample in samples:
        assert [each["role"] for each in sample.transcript.messages] == ["assistant", "tool", "assistant"]
        assert sample.rewards[1] == 1 and not sample.forks


def is_constrained(sample):
    return any(each is not None for each in allowed_ids(sample.completion))


@pytest.mark.parametrize("name", ["OpenAI Agents SDK", "Pydantic AI", "LangChain", "Anthropic SDK"])
def test_the_manuals_example_calls_a_tool_in_one_sequence(name):
    look_up = tool("peek", async_peek) if name == "Anthropic SDK" else peek
    assert_called_and_answered(trained(example(name, look_up)))


def test_smolagents():
    """Its instructions take 10,000 tokens, after which the model can only babble within the grammar."""

    def fail(n: Literal[1, 2, 3]) -> str:
        """A.

        Args:
            n: A place.
        """
        return "over"

    def until_the_budget_ends(row, base_url):
        with suppress(smolagents.AgentGenerationError):
            example("smolagents", fail)(row, base_url)
        return 0

    def by_position(completions, **_):
        return list(range(len(completions)))

    (model := player()).config.max_position_embeddings = 2**14
    options = {"model": model, "learning_rate": 1.0, "generation_kwargs": None, "max_completion_length": 100}
    samples = trained(until_the_budget_ends, "fail", by_position, per_device_train_batch_size=4, **options)
    assert all(is_constrained(each) and each.transcript.messages[0]["tool_calls"] for each in samples)
    assert max(len(each.sequences) for each in samples) > 1


def run_config(base_url):
    return agents.RunConfig(model_provider=agents.OpenAIProvider(base_url=base_url, api_key="unused"))


def responses_model(base_url):
    return OpenAIResponsesModel("policy", provider=OpenAIProvider(base_url=base_url, api_key="unused"))


async def typed_openai_agents(row, base_url):
    agent = agents.Agent(name="solver", tools=[agents.function_tool(peek)], output_type=guess)
    return (await agents.Runner.run(agent, row["question"], run_config=run_config(base_url))).final_output.n


async def typed_pydantic_ai(row, base_url):
    return (await pydantic_ai.Agent(responses_model(base_url), output_type=guess).run(row["question"])).output.n


async def typed_langchain(row, base_url):
    agent = create_agent(ChatOpenAI(model="policy", base_url=base_url, api_key="unused"), [peek], response_format=guess)
    return (await agent.ainvoke({"messages": row["question"]}))["structured_response"].n


async def typed_anthropic(row, base_url):
    async with anthropic.AsyncAnthropic(base_url=base_url, api_key="unused") as client:
        messages = [{"role": "user", "content": row["question"]}]
        reply = await client.messages.parse(model="policy", max_tokens=99, messages=messages, output_format=guess)
        return reply.parsed_output.n


@pytest.mark.parametrize(
    ("harness", "word"),
    [(typed_openai_agents, "hi"), (typed_pydantic_ai, "guess"), (typed_langchain, "guess"), (typed_anthropic, "guess")],
)
def test_a_typed_answer_is_sampled_under_a_grammar(harness, word):
    samples = trained(harness, word, None)
    assert all(is_constrained(each) and each.reward in (1, 2, 3) and not each.forks for each in samples)


async def streaming_openai_agents(row, base_url):
    agent = agents.Agent(name="solver", tools=[agents.function_tool(peek)])
    run = agents.Runner.run_streamed(agent, row["question"], run_config=run_config(base_url))
    events = [each.data async for each in run.stream_events() if each.type == "raw_response_event"]
    return "".join(each.delta for each in events if each.type == "response.output_text.delta") == "ok"


async def streaming_pydantic_ai(row, base_url):
    async with pydantic_ai.Agent(responses_model(base_url), tools=[peek]).run_stream(row["question"]) as run:
        return await run.get_output() == "ok"


async def streaming_anthropic(row, base_url):
    tools = [{"name": "peek", "description": "A.", "input_schema": guess.model_json_schema()}]
    messages = [{"role": "user", "content": row["question"]}]
    async with anthropic.AsyncAnthropic(base_url=base_url, api_key="unused") as client:
        while True:
            async with client.messages.stream(model="policy", max_tokens=99, messages=messages, tools=tools) as stream:
                reply = await stream.get_final_message()
            if reply.stop_reason != "tool_use":
                return reply.content[0].text == "ok"
            result = {"type": "tool_result", "tool_use_id": reply.content[0].id, "content": "over"}
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]


@pytest.mark.parametrize("harness", [streaming_openai_agents, streaming_pydantic_ai, streaming_anthropic])
def test_a_streamed_run_calls_a_tool_in_one_sequence(harness):
    assert_called_and_answered(trained(harness))


def test_anthropics_client_reads_thinking_models_and_errors(monkeypatch):
    async def asking(row, base_url):
        options = {"model": "policy", "max_tokens": 99, "messages": [{"role": "user", "content": "hi"}]}
        async with anthropic.AsyncAnthropic(base_url=base_url, api_key="unused") as client:
            async with client.messages.stream(**options, thinking={"type": "adaptive"}) as stream:
                reply = await stream.get_final_message()
            anthropic.types.Message.model_validate(reply.to_dict())
            assert (reply.content[0].thinking, reply.content[1].type) == ("hm", "text") and reply.content[0].signature
            assert [each.id async for each in client.models.list()] == ["policy"]
            with pytest.raises(anthropic.NotFoundError, match="`usage`"):
                await client.messages.count_tokens(model="policy", messages=options["messages"])
            with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
                await client.messages.create(**options, system="x" * 2000)
        return 1

    def thinking(self, body, answer, write=Messages.write):  # the model does not reason
        return write(self, body, ChatAnswer(answer.message | {"reasoning_content": "hm"}, True, 1, 1))

    monkeypatch.setattr(Messages, "write", thinking)
    assert {each.reward for each in played([{}, {}], harness=asking)[0]} == {1}
