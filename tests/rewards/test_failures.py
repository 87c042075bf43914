"""Reward functions that fail, hang, or leave."""

import asyncio
import pickle
import sys
import threading
import time

import pytest

from tests.support.training import assert_matches_oracle, logged, samples_of, spread_reward, train
from umbel import RewardError, rewards
from umbel.rewards import accuracy_reward, answers, runner


def as_async(function):
    async def judge(**keywords):
        return function(**keywords)

    return judge


both_kinds = pytest.mark.parametrize("kind", [lambda function: function, as_async], ids=["plain", "async"])


@both_kinds
def test_a_failure_that_passes_is_retried_with_longer_waits(kind):
    def judge(completion_ids, **_):
        times.append(time.monotonic())
        completion_ids.append([1])  # each try gets its own arguments
        if len(times) < 3:
            raise TimeoutError("429")
        return spread_reward(completion_ids[:-1])

    times = []
    trainer = train(rewards=kind(judge), reward_retries=2, reward_retry_delay=0.05)
    assert logged(trainer, "rewards/judge/retries") == [2] and times[2] - times[1] >= 0.1
    assert_matches_oracle(trainer)


@pytest.mark.parametrize(("error", "calls"), [(TimeoutError, 1), (RuntimeError, 6)])
def test_a_failure_costs_few_further_calls(error, calls):
    def judge(prompts):
        made.append(prompts)
        raise error

    made, rows = [], [{"prompt": "a"}] * 64
    with pytest.raises(RewardError, match=f"'judge' raised {error.__name__}"):
        train(rewards=judge, rows=rows, per_device_train_batch_size=128, num_generations=2, max_completion_length=1)
    assert len(made) <= calls


@both_kinds
def test_a_skipped_failure_leaves_its_sample_out_of_the_baseline(kind):
    def judge(completion_ids, log_extra, **_):
        log_extra("first", [ids[0] for ids in completion_ids])
        return [1 / (ids[0] % 3) for ids in completion_ids]

    trainer = train(rewards=[spread_reward, kind(judge)], reward_failure="skip", reward_batch_size=1)
    samples = samples_of(trainer.rollouts[0])
    failed = [sample.completion.ids[0] % 3 == 0 for sample in samples]
    assert [sample.reward is None for sample in samples] == failed and 0 < sum(failed) < 8
    assert [sample.extras["first"] for sample in samples] == [sample.completion.ids[0] for sample in samples]
    assert logged(trainer, "rewards/judge/failed_ratio") == [sum(failed) / 8]
    assert_matches_oracle(trainer)


@pytest.mark.parametrize("is_async", [False, True])
def test_calls_run_at_once_up_to_the_limit(is_async):
    meeting, running, most = threading.Barrier(2, timeout=20), [], []

    def plain(prompts):
        running.append(1)
        most.append(len(running))
        meeting.wait()
        running.pop()
        return [0] * len(prompts)

    async def later(prompts):
        return await asyncio.to_thread(plain, prompts)

    train(rewards=later if is_async else plain, reward_batch_size=2, reward_concurrency=2)
    assert (len(most), max(most)) == (4, 2)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_long_wait_is_reported_and_can_be_limited(is_async, monkeypatch, caplog):
    async def later(prompts):
        await asyncio.sleep(60)

    monkeypatch.setattr(runner, "_REPORT_SECONDS", 0.05)
    with pytest.raises(RewardError, match=r"no result within `reward_timeout` = 0\.5 s"):
        train(rewards=later if is_async else lambda prompts: time.sleep(5), reward_timeout=0.5)
    assert "Still waiting for the rewards" in caplog.text


def cancelled(**_):
    raise asyncio.CancelledError


async def exits_in_a_task(**_):
    await asyncio.gather(as_async(sys.exit)())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: sys.exit(0), "'<lambda>' raised SystemExit"),
        (as_async(lambda **_: sys.exit(0)), "'judge' raised SystemExit"),
        (exits_in_a_task, "'exits_in_a_task' raised SystemExit"),
        (cancelled, "'cancelled' raised CancelledError"),
        (as_async(cancelled), "'judge' raised CancelledError"),
        (lambda: [10**400] * 8, "returned a huge integer"),
        (lambda: [10**5000] * 8, "returned a huge integer"),
        (lambda: [1j] * 8, "returned 1j"),
    ],
)
def test_whatever_it_does_is_an_error_that_names_it(function, message):
    with pytest.raises(RewardError, match=message):
        train(rewards=function)


def test_a_hard_answer_is_time_limited_on_any_thread_and_silent(monkeypatch, capfd):
    monkeypatch.setattr(answers, "_KILL_SECONDS", 1.0)
    results, texts = [], ["\x1b[2J" + r"\boxed{10^{10^{10}}}"]
    thread = threading.Thread(target=lambda: results.extend(accuracy_reward(texts, ["4"])), daemon=True)
    thread.start()
    thread.join(60)
    monkeypatch.undo()
    assert results + accuracy_reward([r"\boxed{4}"], ["4"]) == [0, 1] and capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "function",
    [
        rewards.get_cosine_scaled_reward(4),
        rewards.get_repetition_penalty_reward(1),
        rewards.get_soft_overlong_punishment(4, 2),
    ],
)
def test_built_in_rewards_pickle(function):
    keywords = {"completions": [r"\boxed{1}"], "solution": ["1"], "completion_ids": [[5, 5, 6]]}
    copy = pickle.loads(pickle.dumps(function))
    assert copy(**keywords) == function(**keywords) != [0] and copy.__name__ == function.__name__
