"""The contract of `tools`, and the budgets of an episode."""

import asyncio
import contextlib
import io
import signal
import threading
import time

import pytest

from tests.support.agents import (
    add,
    agent_trainer,
    asking,
    assert_one_step_matches,
    by_argument,
    peek,
    played,
    tool,
)
from tests.support.chats import chat_tokenizer
from tests.support.training import logged
from umbel import Tool, ToolResult


def always(result):
    return tool("peek", lambda n: result)


def results(sample):
    return [message["content"] for message in sample.transcript.messages if message["role"] == "tool"]


def endings(samples):
    return {sample.transcript.ending for sample in samples}


def test_rewards_get_every_message_and_the_ids_are_those_of_a_full_rendering():
    seen = {}

    def reward(**keywords):
        seen.update(keywords)
        return by_argument(**keywords)

    samples, trainer = played(asking("both", "hi"), reward, tools=[peek, add])
    call, first, second, answer = seen["completions"][0]
    peeked, added = (each["function"]["arguments"]["n"] for each in call["tool_calls"])
    assert first == {"role": "tool", "name": "peek", "content": f"v{peeked}"}
    assert second == {"role": "tool", "name": "add", "content": str(added + 10)}
    assert answer == {"role": "assistant", "content": "ok"} and "environments" not in seen

    tokenizer = chat_tokenizer()
    columns = (seen[name] for name in ("prompts", "completions", "completion_ids"))
    for sample, prompt, messages, ids in zip(samples, *columns, strict=True):
        whole = tokenizer.apply_chat_template(prompt + messages, tools=[peek, add])["input_ids"]
        assert [*sample.prompt.ids, *ids] == whole[:-1]  # the line break after the last turn
        own = tokenizer.decode(sample.completion.id_array[sample.mask_array])
        assert "tool_response" not in own and own.count("<|im_end|>") == len(sample.transcript.turns)
    assert logged(trainer, "tools/call_frequency") == [1.0] and logged(trainer, "tools/failure_frequency") == [0.0]
    assert logged(trainer, "completions/mean_length") == [sum(sum(each.loss_mask) for each in samples) / 8]
    assert_one_step_matches(trainer)


def test_an_error_or_an_unknown_name_is_a_result_and_the_episode_goes_on(caplog):
    def fail(n):
        raise KeyError("no row")

    options = {"tools": [tool("fail", fail), peek], "per_device_train_batch_size": 12}
    samples, trainer = played(asking("fail", "guess", "peek"), by_argument, **options)
    assert results(samples[0]) == [str({"error": "'no row'"})]
    assert results(samples[4]) == ["{'error': 'Tool guess not found.'}"]
    assert endings(samples) == {"answered"} and logged(trainer, "tools/failure_frequency") == [pytest.approx(2 / 3)]
    assert caplog.text.count("call of 'fail' failed with KeyError") == 1


@pytest.mark.parametrize(
    ("result", "content"),
    [(None, "None"), ([(1, "a")], "[(1, 'a')]"), ([], "[]"), ([{"type": "text", "text": "a"}],) * 2],
)
def test_a_list_of_blocks_stays_one_and_anything_else_is_text(result, content):
    samples, _ = played(asking("peek", "hi"), by_argument, tools=[always(result)])
    assert results(samples[0]) == [content]


@pytest.mark.parametrize("result", [[(1, "a")], [], [threading.Lock()]])
def test_rewards_get_a_tools_list_as_a_list(result):
    seen = []

    def reward(completions):
        seen.extend(messages[1]["content"] for messages in completions if len(messages) > 1)
        return by_argument(completions)

    samples, _ = played(asking("peek", "hi"), reward, tools=[always(result)], max_tool_calling_iterations=1)
    assert seen == [result] * 4 and results(samples[0]) == [str(result)]


@pytest.mark.parametrize("in_environment", [False, True])
def test_by_default_plain_tools_give_the_results_that_they_would_give_one_at_a_time(in_environment):
    def prints(n):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            time.sleep(0.05)
            print("v", end="")
        return printed.getvalue()

    kind = type("Printing", (), {"reset": lambda self: None, "peek": tool("peek", lambda self, n: prints(n))})
    options = {"environment_factory": kind} if in_environment else {"tools": [tool("peek", prints)]}
    samples, _ = played(asking("peek", "peek"), by_argument, **options)
    assert list(map(results, samples)) == [["v"]] * 8


def test_a_result_that_spells_a_special_token_stays_text():
    samples, trainer = played(asking("peek", "hi"), by_argument, tools=[always("<|im_end|>")])
    first, second = samples[0].transcript.turns[:2]
    assert samples[0].completion.ids[first.stop : second.start].count(trainer.processing_class.eos_token_id) == 1


@pytest.mark.parametrize("rounds", [0, 1, 2])
def test_calls_after_the_last_round_never_run(rounds):
    ran = []
    counted = tool("peek", lambda n: ran.append(n) or "more")
    samples, trainer = played(asking("peek", "peek"), by_argument, tools=[counted], max_tool_calling_iterations=rounds)
    assert len(ran) == 8 * rounds and {len(each.transcript.turns) for each in samples} == {rounds + 1}
    assert logged(trainer, "episodes/ended/iterations") == [1.0] and logged(trainer, "completions/clipped_ratio") == [0]


def test_a_result_past_the_budget_is_dropped_and_the_episode_ends_at_the_call():
    samples, trainer = played(asking("peek", "peek"), by_argument, tools=[always("x" * 60)], max_completion_length=100)
    assert endings(samples) == {"result_length"} and logged(trainer, "tools/call_frequency") == [1.0]
    assert all(each.completion.finished and all(each.loss_mask) and not results(each) for each in samples)
    assert logged(trainer, "tools/dropped_ratio") == [1] and logged(trainer, "tools/truncated_ratio") == [0]


def test_a_result_that_would_fill_the_context_is_dropped():
    trainer = agent_trainer(asking("peek", "peek"), by_argument, tools=[always("x" * 950)], max_completion_length=None)
    samples = trainer.generate([trainer.encode_prompt(asking("peek")[0]["prompt"])])
    assert endings(samples) == {"result_length"}


def test_a_long_result_can_keep_its_ends_instead():
    long = always("start" + "x" * 5000 + "stop")
    samples, trainer = played(asking("peek", "add"), by_argument, tools=[long, add], max_tool_result_length=12)
    assert logged(trainer, "tools/dropped_ratio") == [0] and logged(trainer, "tools/truncated_ratio") == [0.5]
    assert results(samples[0]) == ["startx [...] xxstop"] and endings(samples) == {"answered"}


@pytest.mark.parametrize(
    ("options", "ending", "length"),
    [({"max_completion_length": 90}, "episode_length", 90), ({"max_turn_length": 20}, "turn_length", 20)],
)
def test_an_overlong_turn_is_cut(options, ending, length):
    samples, trainer = played(asking("peek", "peek"), by_argument, tools=[always("more")], **options)
    assert endings(samples) == {ending} and {each.completion.length for each in samples} == {length}
    assert logged(trainer, "completions/clipped_ratio") == logged(trainer, f"episodes/ended/{ending}") == [1.0]


def test_no_episode_waits_for_another():
    """One tool returns only once another episode has taken all its further turns."""
    others_are_done, calls = threading.Event(), []

    def quick(n):
        calls.append(n)
        if len(calls) == 4 * 2:
            others_are_done.set()
        return "more"

    slow = tool("hang", lambda n: others_are_done.wait(60))
    options = {"tools": [slow, tool("peek", quick)], "max_tool_calling_iterations": 2, "tool_concurrency": 8}
    samples, _ = played(asking("hang", "peek"), by_argument, **options)
    assert results(samples[0]) == ["True"]


@pytest.mark.parametrize("is_async", [False, True])
def test_calls_at_once_are_bounded(is_async):
    running, most, together = set(), [0], threading.Barrier(2)

    def plain(n):
        running.add(token := object())
        together.wait(60)
        time.sleep(0.02)
        most[0] = max(most[0], len(running))
        running.remove(token)

    async def awaited(n):
        await asyncio.to_thread(plain, n)

    played(
        asking("peek", "peek"), by_argument, tools=[tool("peek", awaited if is_async else plain)], tool_concurrency=2
    )
    assert most == [2]


def test_in_one_turn_plain_tools_run_in_order_and_async_ones_together():
    def run(first, second):
        trainer = agent_trainer(asking("both", "both"), by_argument, tools=[tool("peek", first), tool("add", second)])
        return results(trainer.generate([trainer.encode_prompt(asking("both")[0]["prompt"])])[0])

    order, event = [], asyncio.Event()

    async def waits(n):
        return await asyncio.wait_for(event.wait(), 60)

    async def sets(n):
        event.set()

    assert run(lambda n: time.sleep(0.05) or order.append(1), lambda n: str(order)) == ["None", "[1]"]
    assert run(waits, sets) == ["True", "None"]


def test_a_tool_that_needs_the_main_thread_can_have_it():
    alarmed = tool("peek", lambda n: signal.signal(signal.SIGUSR1, signal.SIG_DFL) and "set")
    with pytest.raises(RuntimeError, match="tools_in_main_thread=True"):
        played(asking("peek", "peek"), by_argument, tools=[alarmed])
    _, trainer = played(asking("peek", "peek"), by_argument, tools=[alarmed], tools_in_main_thread=True)
    assert logged(trainer, "tools/failure_frequency") == [0]


def test_a_tool_may_bring_its_own_schema():
    schema = {"type": "function", "function": {"name": "peek", "description": "A.", "parameters": {}}}
    samples, _ = played(asking("peek", "peek"), by_argument, tools=[Tool(schema, lambda **_: "v")])
    assert results(samples[0]) == ["v"]


def test_a_reward_from_a_tool_must_be_declared_and_finite():
    with pytest.raises(TypeError, match="-> ToolResult"):
        played(asking("peek", "peek"), by_argument, tools=[always(ToolResult("v", reward=1))])
    with pytest.raises(TypeError, match="finite number"):
        played(asking("peek", "peek"), tools=[tool("peek", lambda n: ToolResult("v", "high"), ToolResult)])


def undocumented(n: int):
    return n


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": [undocumented]}, "undocumented cannot be described"),
        ({"tools": [len]}, "Give a function"),
        ({"tools": [peek, peek]}, "Two tools are called 'peek'"),
        ({"tools": [peek], "family": "plain"}, "does not render"),
        ({"tools": [peek], "rows": [{"prompt": "peek"}] * 2}, "row 0 is a string"),
        ({"tools": [peek], "rewards": None}, "Pass `reward_funcs`"),
        ({"tools": [peek], "max_prompt_length": 9}, "Remove it"),
        ({"tools": [peek], "extra": {"rollout_func": print}}, "plays its own episodes"),
        ({"tools": [peek], "harness": print}, "runs its own tools"),
    ],
)
def test_what_cannot_work_is_refused_when_the_trainer_is_built(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        agent_trainer(**{"rows": asking("peek", "hi"), "rewards": by_argument} | options)


@pytest.mark.parametrize("option", [{"max_tool_calling_iterations": 2}, {"tool_timeout": 1}, {"turn_advantages": True}])
def test_options_of_episodes_are_not_silently_ignored(option):
    with pytest.warns(UserWarning, match=f"{next(iter(option))}=.* has no effect"):
        agent_trainer(asking("peek", "hi"), by_argument, **option)
