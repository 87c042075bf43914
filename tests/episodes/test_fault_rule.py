"""An episode's reward describes what the policy did, wherever a failure happens and whatever its error is."""

import asyncio
import errno
import json
import socket
import subprocess
import traceback
import urllib.error
from dataclasses import replace

import aiohttp
import httpx2
import openai
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.episodes.test_harness import ask
from tests.support.agents import asking, assert_one_step_matches, played, tool
from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.training import ROWS, logged, make_config, make_trainer, samples_of, train
from umbel import EnvironmentCrashError, GRPOTrainer, KTOConfig, KTOTrainer, RewardError
from umbel.rewards.faults import is_infrastructure
from umbel.trainers.kto.sources import LABEL

REQUEST = httpx2.Request("POST", "http://127.0.0.1/")  # it is never sent
CLEAR = "\x1b[2J"


def wrapped(cause, error=None):
    error = error or RuntimeError("The agent failed.")
    error.__cause__ = cause
    return error


def with_status(status):
    return openai.APIStatusError("Refused.", response=httpx2.Response(status, request=REQUEST), body=None)


POLICY_ERRORS = [
    KeyError("made_up_tool"),
    json.JSONDecodeError("Expecting value", "ten", 0),
    SystemExit(1),
    TimeoutError(),
    subprocess.TimeoutExpired("python", 1),
    FileNotFoundError(errno.ENOENT, "No such file"),
    BrokenPipeError(),
    with_status(404),
    wrapped(socket.gaierror(socket.EAI_NONAME, "Name not known"), httpx2.ConnectError("Name not known")),
    ExceptionGroup("Tasks failed.", [ValueError()]),
]
OUTAGES = [
    EnvironmentCrashError("The sandbox is gone."),
    ConnectionRefusedError(),
    OSError(errno.EMFILE, "Too many open files"),
    httpx2.ReadTimeout("Too slow."),
    aiohttp.ServerDisconnectedError(),
    openai.APIConnectionError(request=REQUEST),
    urllib.error.HTTPError("", 502, "Bad gateway", None, None),
    with_status(429),
    wrapped(ConnectionResetError()),
    ExceptionGroup("Tasks failed.", [ValueError(), EnvironmentCrashError()]),
]
ERRORS = {"policy": POLICY_ERRORS, "outage": OUTAGES}


def test_errors_are_told_apart():
    assert [each for each in POLICY_ERRORS if is_infrastructure(each)] == []
    assert [each for each in OUTAGES if not is_infrastructure(each)] == []


def meet(fate):
    kind, value = fate
    if kind != "reward":
        raise ERRORS[kind][value]
    return value


class Base:
    def reset(self, fate, seed):
        self.fate = fate


class InStep(Base):
    def step(self, reply):
        return "", meet(self.fate), True, False, {}


class InGetReward(Base):
    def get_reward(self):
        return meet(self.fate)


class InTool(Base):
    guess = tool("guess", lambda self, n: meet(self.fate))

    def get_reward(self):
        return self.fate[1] if self.fate[0] == "reward" else 0.25


class InReset(InGetReward):
    def reset(self, fate, seed):
        self.fate = "reward", meet(fate)


async def after_a_reply(row, base_url):
    await ask(base_url)
    return meet(row["fate"])


async def before_a_reply(row, base_url):
    reward = meet(row["fate"])
    await ask(base_url)
    return reward


PLACES = {
    "step": {"environment_factory": InStep},
    "get_reward": {"environment_factory": InGetReward},
    "tool": {"environment_factory": InTool},
    "reset": {"environment_factory": InReset},
    "harness": {"harness": after_a_reply},
    "start of a harness": {"harness": before_a_reply},
    "reward function": {"rewards": lambda fate: list(map(meet, fate)), "reward_failure": "penalize"},
}
REWARDS = st.tuples(st.just("reward"), st.sampled_from([-2, -0.5, 0, 1, 3]))
FATES = REWARDS | st.tuples(st.sampled_from(list(ERRORS)), st.integers(0, 9))


def fated(fates):
    class Fated(GRPOTrainer):
        def generate(self, prompts):
            pairs = zip(prompts, fates, strict=True)
            return super().generate([replace(each, row={**each.row, "fate": fate}) for each, fate in pairs])

    return Fated


def expected_rewards(place, group):
    worst = min([0, *(value for kind, value in group if kind == "reward")])
    of_policy = {"tool": 0.25, "reset": None, "start of a harness": None}.get(place, worst)
    return [{"reward": value, "policy": of_policy, "outage": None}[kind] for kind, value in group]


@pytest.mark.parametrize("place", PLACES)
@settings(max_examples=3)
@given(REWARDS, st.lists(FATES, min_size=7, max_size=7))
@example(
    ("reward", 1), [("policy", 0), ("outage", 1), ("reward", -2), ("reward", 3), ("policy", 2), *[("outage", 8)] * 2]
)
def test_a_failure_earns_what_the_rule_says(place, first, rest):
    fates, options = [first, *rest], dict(PLACES[place])
    options |= {"reward_batch_size": 1} if place == "reward function" else {}
    rows = [row | {"fate": None} for row in asking(*["guess" if place == "tool" else "hi"] * 2)]
    samples, trainer = played(rows, kind=fated(fates), **options)

    expected = expected_rewards(place, fates[:4]) + expected_rewards(place, fates[4:])
    assert [sample.reward for sample in samples] == expected
    rewarded = [each for each in expected if each is not None]
    mean = pytest.approx([sum(rewarded) / len(rewarded)])
    assert logged(trainer, "reward") == mean
    assert logged(trainer, f"rewards/{trainer.reward_func_names[0]}/mean") == mean
    if place == "reward function":
        assert logged(trainer, "rewards/<lambda>/failed_ratio") == [sum(kind != "reward" for kind, _ in fates) / 8]
    else:
        penalized = sum(kind == "policy" for kind, _ in fates) * (place in ("step", "get_reward", "harness"))
        assert logged(trainer, "episodes/policy_error_ratio") == [penalized / 8]
        assert logged(trainer, "episodes/ended/crashed") == [expected.count(None) / 8]


MIXED = [
    ("reward", 1),
    ("policy", 0),
    ("outage", 0),
    ("reward", 3),
    ("reward", -2),
    ("policy", 1),
    *[("reward", 1)] * 2,
]


def test_a_penalized_episode_is_trained_on():
    rows = [row | {"fate": None} for row in asking("guess", "guess")]
    samples, trainer = played(rows, kind=fated(MIXED), environment_factory=InGetReward)
    assert samples[1].advantage < 0 and any(samples[1].loss_mask) and samples[1].transcript.ending == "policy_error"
    assert_one_step_matches(trainer)


def test_a_failure_ranks_last_under_any_weights_and_aggregation():
    def cost(completions):
        return list(range(1, len(completions) + 1))

    rows = [row | {"fate": None} for row in asking("hi", "hi")]
    options = {"reward_weights": [-1, 1], "multi_objective_aggregation": "normalize_then_sum"}
    samples, _ = played(rows, cost, kind=fated(MIXED), environment_factory=InGetReward, **options)
    assert (samples[1].rewards, samples[5].rewards, samples[5].reward) == ((2, 0), (5, -2), -5)
    assert samples[1].advantage < min(samples[0].advantage, samples[3].advantage)
    assert samples[5].advantage < min(samples[n].advantage for n in (4, 6, 7))


@pytest.mark.parametrize("staleness", [0, 1])
def test_one_completion_that_breaks_a_call_does_not_cost_the_others_their_rewards(staleness):
    def judge(completion_ids):
        return [2 / (ids[0] % 3) for ids in completion_ids]

    trainer = train(rewards=judge, reward_failure="penalize", max_staleness=staleness, max_steps=2)
    samples = samples_of(trainer.rollouts[1])
    assert [each.reward for each in samples] == [[0, 2, 1][each.completion.ids[0] % 3] for each in samples]
    assert 0 < sum(each.is_penalized for each in samples) < 8


@pytest.mark.parametrize("is_async", [False, True])
def test_a_completion_that_hangs_a_reward_ranks_no_higher_than_a_wrong_one(is_async):
    ended = []

    def plain(fate):
        try:
            while fate[0][0] == "policy":
                pass
        finally:
            ended.append(fate)
        return [fate[0][1]]

    async def awaited(fate):
        await asyncio.sleep(60 * (fate[0][0] == "policy"))
        return plain(fate)

    fates = [("reward", 1), ("reward", -1), ("policy", 0), *[("reward", 1)] * 5]
    options = {"reward_failure": "penalize", "reward_timeout": 1, "reward_batch_size": 1}
    samples = samples_of(train(fated(fates), rewards=awaited if is_async else plain, **options).rollouts[0])
    assert [each.reward for each in samples[:4]] == [1, -1, -1, 1] and len(ended) == 8 - is_async


@pytest.mark.parametrize(("mode", "staleness"), [("skip", 0), ("penalize", 0), ("skip", 1)])
@pytest.mark.parametrize(("good_steps", "last_step"), [(0, 2), (1, 8)])
def test_a_dead_judge_saves_and_stops_the_run(mode, staleness, good_steps, last_step, tmp_path):
    def judge(number):
        if len(calls) == good_steps:
            raise PermissionError("The key has expired.")
        calls.append(number)
        return [0] * len(number)

    calls, options = [], {"max_steps": 20, "max_staleness": staleness, "save_strategy": "steps", "save_steps": 99}
    trainer = make_trainer(rewards=judge, reward_failure=mode, output_dir=tmp_path, **options)
    with pytest.raises(RewardError, match=r"'judge' failed on all of the last \d+ completions.*key has expired"):
        trainer.train()
    assert [each.name for each in tmp_path.glob("checkpoint-*")] == [f"checkpoint-{last_step}"]


def test_a_bug_that_ends_every_episode_stops_training_but_not_an_evaluation(tmp_path):
    rows = [row | {"fate": ("policy", 0)} for row in asking("hi", "hi")]
    _, trainer = played(rows, harness=after_a_reply, max_steps=2, output_dir=tmp_path)
    assert trainer.evaluate(rows)["eval_reward"] == 0
    with pytest.raises(RuntimeError, match=r"last 24 episodes ended in an error.*KeyError: 'made_up_tool'"):
        trainer.train()


def test_online_kto_labels_a_penalized_completion_undesirable_under_any_threshold():
    def judge(completion_ids):
        rewards = [1 / (ids[0] % 3) for ids in completion_ids]
        scored.extend(rewards)
        return rewards

    class Recording(KTOTrainer):
        def plan_step(self, data):
            labels.extend((sample.reward, sample.extras[LABEL]) for sample in data)
            return super().plan_step(data)

    scored, labels = [], []
    options = {"num_generations": 4, "max_completion_length": 4, "reward_threshold": -1, "reward_failure": "penalize"}
    args = make_config(KTOConfig, **options)
    Recording(
        tiny_model(), args=args, train_dataset=ROWS, processing_class=tiny_tokenizer(), reward_funcs=judge
    ).train()
    assert {label for reward, label in labels if reward == 0} == {False} and sum(each for _, each in labels) == len(
        scored
    )


def shouts(*_, **__):
    raise ValueError(f"No answer in {CLEAR}")


async def shouting(row, base_url):
    await ask(base_url)
    shouts()


@pytest.mark.parametrize(
    "options",
    [
        {"rewards": shouts},
        {"rewards": shouts, "reward_failure": "skip", "max_steps": 3},
        {"harness": shouts},
        {"harness": shouting, "max_steps": 3},
        {"environment_factory": shouts},
        {"environment_factory": type("Loud", (InGetReward,), {"reset": shouts})},
    ],
)
def test_no_error_reaches_the_terminal_raw(options, caplog, tmp_path):
    with pytest.raises(RuntimeError) as raised:
        played(asking("hi", "hi"), output_dir=tmp_path, **options)
    shown = "".join(traceback.format_exception(raised.value)) + caplog.text
    assert "\x1b" not in shown and "No answer in \\u001b[2J" in str(raised.value) and "in shouts" in shown
