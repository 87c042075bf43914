"""A tool or an environment that misbehaves affects only its own episode."""

import asyncio
import itertools
import socket
import sys
import threading
import time
import warnings

import pytest

from tests.support.agents import (
    Guessing,
    add,
    agent_trainer,
    asking,
    assert_one_step_matches,
    by_argument,
    peek,
    played,
    tool,
)
from tests.support.training import logged, samples_of
from umbel import EnvironmentCrashError
from umbel.generation.engine.decoding import Decoding
from umbel.rewards.faults import is_infrastructure


@pytest.fixture
def hang():
    is_over = threading.Event()
    yield is_over.wait
    is_over.set()


async def sleeps(n):
    await asyncio.Event().wait()


async def exits(n):
    sys.exit(3)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda n: threading.Event().wait(30), "no result within 1 s"),
        (sleeps, "no result within 1 s"),
        (lambda n: sys.exit(3), "exited with status 3"),
        (exits, "exited with status 3"),
        (lambda: None, "unexpected keyword"),
        (lambda n: [{"type": "image", "image": b"not one"}], "cannot be read"),
    ],
)
def test_a_tool_that_hangs_or_exits_gives_an_error_as_its_result(fault, words):
    samples, trainer = played(asking("hang", "peek"), by_argument, tools=[tool("hang", fault), peek], tool_timeout=1)
    assert all(words in sample.transcript.messages[1]["content"] for sample in samples[:4])
    assert logged(trainer, "tools/failure_frequency") == [pytest.approx(0.5)]


def test_an_async_tool_that_blocks_its_loop_does_not_hold_up_later_ones(hang):
    async def blocks(n):
        hang()

    options = {"tools": [tool("hang", blocks), add], "tool_timeout": 1, "max_steps": 2}
    _, trainer = played(asking("hang", "hi", "add", "add"), by_argument, **options)
    assert logged(trainer, "tools/failure_frequency") == [pytest.approx(1), 0]


def test_a_call_that_blocks_the_loop_is_not_blamed_on_those_that_it_holds_up(hang):
    calls = itertools.count()

    async def blocks(n):
        await asyncio.Event().wait() if next(calls) < 3 else hang()

    samples, _ = played(asking("hang", "hi"), by_argument, tools=[tool("hang", blocks)], tool_timeout=3)
    assert sorted(sample.transcript.ending for sample in samples[:4]) == ["answered", *["crashed"] * 3]


def test_an_endless_loop_is_interrupted_before_the_next_call():
    running, others = [], []

    def spins(n):
        others.append(len(running))
        running.append(n)
        try:
            while len(others) == 1:
                pass
        finally:
            running.pop()

    _, trainer = played(asking("hang", "hi"), by_argument, tools=[tool("hang", spins)], tool_timeout=1)
    assert others == [0] * 4 and logged(trainer, "tools/failure_frequency") == [pytest.approx(1 / 4)]


@pytest.mark.parametrize("limit", [None, 10])
def test_a_result_of_100_mb_is_never_tokenized_or_kept(limit):
    huge = "x y" * 35_000_000
    options = {"tools": [tool("huge", lambda n: huge), peek], "max_tool_result_length": limit}
    samples, _ = played(asking("huge", "peek"), by_argument, **options)
    assert [each.transcript.ending for each in samples[::4]] == ["answered" if limit else "result_length", "answered"]
    assert len(str(samples[0].transcript)) < 1000


def failing(method, fault):
    """`Guessing`, whose third call of `method` meets `fault`."""
    calls, closed = itertools.count(), []

    def wrapped(self, *arguments, **keywords):
        if next(calls) == 2:
            fault()
        return getattr(Guessing, method)(self, *arguments, **keywords)

    def close(self):
        closed.append(self)

    own = tool("guess", lambda self, n: wrapped(self, n)) if method == "guess" else wrapped
    return type("Failing", (Guessing,), {method: own, "close": close, "_closed": closed})


def gone():
    raise EnvironmentCrashError("The sandbox is gone.")


@pytest.mark.parametrize(
    ("method", "hangs"),
    [*((each, False) for each in ("__init__", "reset", "guess", "get_reward")), ("__init__", True), ("reset", True)],
)
def test_a_crashed_episode_has_no_reward_no_loss_and_no_part_in_the_baseline(method, hangs, hang, caplog):
    sizes = []

    def reward(completions, **_):
        sizes.append(len(completions))
        return by_argument(completions)

    options = {"environment_factory": failing(method, hang if hangs else gone), "tool_timeout": 2}
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Every reward function returned None")
        samples, trainer = played(asking("guess", "guess"), reward, **options)
    (crashed,) = [sample for sample in samples if sample.transcript.ending == "crashed"]
    assert crashed.reward is None and not any(crashed.loss_mask) and sizes == [7]
    assert ("no result within" if hangs else "sandbox is gone") in crashed.transcript.error
    assert logged(trainer, "episodes/ended/crashed") == [1 / 8] and "1 of 8 episodes crashed" in caplog.text
    assert logged(trainer, "completions/min_length")[0] > 0
    assert_one_step_matches(trainer)


@pytest.mark.parametrize("method", ["guess", "get_reward"])
def test_an_environment_that_hangs_after_a_reply_penalizes_its_episode(method, hang):
    samples, _ = played(asking("guess", "guess"), environment_factory=failing(method, hang), tool_timeout=1)
    (failed,) = [sample for sample in samples if sample.is_penalized]
    assert (failed.reward, failed.transcript.ending) == (0, "policy_error") and any(failed.loss_mask)
    assert "no result within" in failed.transcript.error


def test_a_crashed_environment_is_closed_and_never_used_again():
    kind, used = failing("reset", gone), []

    def reward(environments, **_):
        used.append(set(environments))
        return [0.0] * len(environments)

    played(asking("guess", "guess"), reward, environment_factory=kind, max_steps=2)
    assert len(set(kind._closed)) == 9 and set(kind._closed) - used[0] - used[1] and used[0] < used[1]


def test_if_every_episode_crashes_the_run_stops_with_the_cause():
    class Broken(Guessing):
        def reset(self, **row):
            return row["level"]

    with pytest.raises(RuntimeError, match=r"All of the last 8 episodes crashed.*Broken.reset.*'level'") as raised:
        played(asking("guess", "guess"), environment_factory=Broken)
    assert isinstance(raised.value.__cause__, KeyError)


def test_the_engines_error_ends_the_run_and_the_trainer_can_go_on(monkeypatch):
    trainer, steps = agent_trainer(asking("guess", "guess"), environment_factory=Guessing), itertools.count()
    advance = Decoding.advance

    def faulty(self):
        if next(steps) == 60:
            raise MemoryError("The device is full.")
        return advance(self)

    monkeypatch.setattr(Decoding, "advance", faulty)
    with pytest.raises(MemoryError, match="device is full"):
        trainer.train()
    trainer.train()
    assert {sample.transcript.ending for sample in samples_of(trainer.rollouts[0])} == {"answered"}


def test_an_async_tool_that_blocks_for_a_while_does_not_use_up_the_others_time():
    async def blocks(n):
        time.sleep(0.5)

    _, trainer = played(asking("peek", "peek"), by_argument, tools=[tool("peek", blocks)], tool_timeout=2)
    assert logged(trainer, "tools/failure_frequency") == [0]


def test_environments_are_closed_before_an_error_leaves_train():
    closed = []

    class Slow(Guessing):
        def get_reward(self):
            gone()

        def close(self):
            closed.append(time.sleep(0.3))

    with pytest.raises(RuntimeError, match="episodes crashed"):
        played(asking("guess", "guess"), environment_factory=Slow)
    assert len(closed) == 8


def test_only_a_sockets_timeout_is_the_infrastructures():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname(), 0.01) as own,
        own.makefile("rb") as replies,
        pytest.raises(TimeoutError) as caught,
    ):
        replies.read(1)
    assert is_infrastructure(caught.value) and not is_infrastructure(TimeoutError("the policy's program is slow"))
