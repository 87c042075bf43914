"""The contract of `environment_factory`, plain-text environments, and rewards for single turns."""

import random
import sqlite3
import time
from statistics import fmean, stdev

import gymnasium
import pytest

from tests.support.agents import (
    Guessing,
    Scoring,
    Talking,
    agent_trainer,
    asking,
    assert_one_step_matches,
    by_argument,
    chat_model,
    peek,
    played,
    talking,
)
from tests.support.training import logged, samples_of


def test_an_environment_gives_tools_and_a_reward_named_after_it():
    seen = {}

    def guesses(environments, completions, transcripts, **_):
        seen.update(environments=[list(each.guesses) for each in environments], transcripts=transcripts)
        return by_argument(completions)

    samples, trainer = played(asking("guess", "guess"), guesses, environment_factory=Guessing, reward_weights=[0.5])
    assert trainer.reward_func_names == ["guesses", "Guessing"] and trainer.reward_weights.tolist() == [0.5, 1]
    assert [sum(each) for each in seen["environments"]] == [sample.rewards[0] for sample in samples]
    assert seen["transcripts"] == [sample.transcript for sample in samples]
    assert [each.reward for each in samples] == pytest.approx(
        [each.rewards[0] / 2 + each.rewards[1] for each in samples]
    )
    assert len({len(sample.transcript.turns) for sample in samples}) > 1
    assert_one_step_matches(trainer)


@pytest.mark.parametrize("added", ["ss", [{"type": "text", "text": "ss"}]])
def test_reset_gets_the_row_and_its_text_joins_the_last_message(added):
    rows = []

    class Joining(Guessing):
        def reset(self, **row):
            rows.append(row)
            return super().reset() or added

        @property
        def not_yet(self):
            raise AssertionError("A property is no tool, and is never read.")

    samples, trainer = played(asking("gue", "gue"), environment_factory=Joining, tools=[peek])
    text = trainer.processing_class.decode(samples[0].prompt.ids)
    assert "Tools: peek: A. guess: A.<" in text and "user\nguess<" in text
    assert rows[0] == asking("gue")[0] and "ss" in str(samples[0].prompt.row["prompt"])


def test_a_group_shares_its_task_with_or_without_a_seed_parameter():
    class Unseeded(Talking):
        def reset(self):
            return super().reset(random.getrandbits(30))

    for kind in (Talking, Unseeded):
        runs = [played(None, None, chat_model(), environment_factory=kind, **talking())[1] for _ in range(2)]
        tasks = [[{each.prompt.ids for each in group.samples} for group in run.rollouts[0]] for run in runs]
        assert tasks[0] == tasks[1] and tasks[0][0] != tasks[0][1] and set(map(len, tasks[0])) == {1}


def test_under_staleness_a_group_shares_its_task_whatever_a_judge_draws():
    tasks = {}

    class Unseeded(Talking):
        def reset(self, number):
            time.sleep(0.005)
            tasks.setdefault(number, set()).add(random.random())
            return super().reset(0)

    def judge(completions):
        for _ in range(400):
            time.sleep(random.random() / 500)
        return [0] * len(completions)

    options = {"max_staleness": 2, "max_steps": 5, "per_device_train_batch_size": 4, "max_completion_length": 2}
    played(asking(*"abcde"), judge, chat_model(), environment_factory=Unseeded, **options)
    assert list(map(len, tasks.values())) == [1] * 5


def test_each_row_picks_its_environment_from_a_dict():
    class Named(Scoring):
        def reset(self, **row):
            assert "environment" not in row
            super().reset(0)

        def step(self, n: int) -> str:
            """A.

            Args:
                n: With a docstring like this one, `step` is a tool.
            """
            return "over"

    rows = [row | {"environment": name} for row, name in zip(asking("guess", "step"), "ab", strict=True)]
    samples, trainer = played(rows, by_argument, environment_factory={"a": Guessing, "b": Named})
    assert ["step: A." in trainer.processing_class.decode(samples[n].prompt.ids) for n in (0, 4)] == [False, True]
    assert samples[4].transcript.messages[1] == {"role": "tool", "name": "step", "content": "over"}
    assert [samples[n].rewards[1] != samples[n].rewards[1] for n in (0, 4)] == [False, True]  # NaN
    with pytest.raises(ValueError, match=r"Row 1 names the environment 'b'.*\['a'\]"):
        agent_trainer(rows, environment_factory={"a": Guessing})


@pytest.mark.parametrize("in_main_thread", [False, True])
def test_instances_keep_to_one_thread_are_used_again_and_are_closed(in_main_thread):
    made, closed = [], []

    class Database(Guessing):
        def __init__(self):
            self._connection = sqlite3.connect(":memory:")
            made.append(self)

        def guess(self, n: int) -> str:
            """A.

            Args:
                n: A guess.
            """
            return self._connection.execute("select 'v'").fetchone()[0]

        def close(self):
            self._connection.close()
            closed.append(self)

    rows = asking("guess", "guess")
    options = {"max_steps": 3, "tools_in_main_thread": in_main_thread, "extra": {"eval_dataset": rows}}
    _, trainer = played(rows, environment_factory=Database, **options)
    assert logged(trainer, "tools/failure_frequency") == [0] * 3 and len(made) == 8 and set(closed) == set(made)
    assert trainer.evaluate()["eval_tools/call_frequency"] == 1 and len(closed) == len(made) == 16


def test_an_environment_ends_its_episode_and_rewards_single_turns():
    samples, trainer = played(asking("guess", "guess"), environment_factory=Scoring)
    for sample in samples:
        rewards = [turn.reward for turn in sample.transcript.turns]
        assert sample.reward == sum(rewards) == by_argument([sample.transcript.messages])[0] / 2
        assert (rewards[-1] == 1.5 or len(rewards) == 3) and 1.5 not in rewards[:-1]
        assert sample.transcript.messages[-1]["role"] == "tool" and sample.loss_mask[-1]
    assert logged(trainer, "episodes/ended/environment") == [1.0]
    assert_one_step_matches(trainer)


def test_with_turn_advantages_a_turn_gets_no_credit_for_earlier_rewards():
    def left(sample, turn):
        return sample.reward - 2 * sum(each.reward for each in sample.transcript.turns[:turn])

    def advantage(group, sample, turn):
        return left(sample, turn) - fmean(left(each, turn) for each in group.samples)

    options = {"environment_factory": Scoring, "turn_advantages": True, "reward_weights": [1.0, 2.0]}
    _, trainer = played(asking("guess", "guess"), by_argument, **options)
    assert_one_step_matches(trainer, advantage)
    with pytest.raises(AssertionError):
        assert_one_step_matches(trainer)


@pytest.mark.parametrize("scale", ["batch", "none"])
def test_turn_advantages_follow_scale_rewards(scale):
    options = {"environment_factory": Scoring, "turn_advantages": True, "scale_rewards": scale}
    samples, trainer = played(asking("guess", "guess"), **options)
    divisor = stdev(sample.reward for sample in samples) + 1e-4 if scale == "batch" else 1.0

    def reward_to_go(sample, turn):
        return sum(each.reward for each in sample.transcript.turns[turn:])

    def centered(group, sample, turn):
        return reward_to_go(sample, turn) - fmean(reward_to_go(each, turn) for each in group.samples)

    def rescaled(group, sample, turn):
        """Cancel the oracle's own division by the group's standard deviation."""
        return centered(group, sample, turn) * (stdev(each.reward for each in group.samples) + 1e-4) / divisor

    assert_one_step_matches(trainer, rescaled)
    with pytest.raises(AssertionError):  # otherwise these groups could not tell `scale` from "group"
        assert_one_step_matches(trainer, centered)


def test_a_gymnasium_environment_needs_no_tool_syntax_and_no_rows():
    class Counting(gymnasium.Env):
        action_space = observation_space = gymnasium.spaces.Text(99)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.left = int(self.np_random.integers(2, 4))
            return f"{self.left} left of {list(options)}", {}

        def step(self, action):
            self.left -= 1
            return f"{self.left} left", len(action), False, not self.left, {}

    samples, trainer = played(None, None, chat_model("plain"), "plain", environment_factory=Counting, **talking())
    for sample in samples:
        replies, seen = sample.transcript.messages[::2], sample.transcript.messages[1::2]
        assert sample.prompt.row["prompt"] == [{"role": "user", "content": f"{len(replies)} left of ['prompt']"}]
        assert seen[-1] == {"role": "user", "content": "0 left"}
        assert sample.reward == sum(len(each["content"]) for each in replies)
    assert_one_step_matches(trainer)


def test_a_plain_text_environment_takes_no_more_steps_than_allowed():
    options = talking() | {"environment_factory": Talking, "max_tool_calling_iterations": 2}
    trainer = played(None, None, chat_model(), **options)[1]
    turns = [sample.transcript.turns for sample in samples_of(trainer.rollouts[0])]
    assert max(map(len, turns)) == 2 and all(turn.reward is not None for each in turns for turn in each)
    assert logged(trainer, "episodes/ended/iterations")[0] > 0


class Needy(Guessing):
    def reset(self, level):
        pass


class Untupled(Talking):
    def step(self, action):
        return "next"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"environment_factory": Guessing()}, "Give the class itself"),
        ({"environment_factory": object}, "no `reset` method"),
        ({"environment_factory": {}}, "empty dict"),
        ({"environment_factory": Needy}, "Needy.reset needs `level`, and row 0"),
        ({"environment_factory": Untupled}, r"Return \(observation, reward"),
        ({"environment_factory": Talking, "tools": [peek]}, "Remove `tools`"),
        ({"environment_factory": Guessing, "rows": None, "max_steps": -1}, "Set `max_steps`"),
        ({"environment_factory": {"a": Guessing}}, "Row 0 names no environment"),
        ({"environment_factory": Guessing, "reward_weights": [1, 1, 1]}, "3 entries"),
    ],
)
def test_what_cannot_work_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        played(**{"rows": asking("guess", "hi")} | options)


def test_an_episode_that_earns_no_turn_reward_gets_0_and_stays_in_the_baseline():
    samples, _ = played(asking("hi", "guess"), environment_factory=Scoring)
    assert [sample.reward for sample in samples[:4]] == [0.0] * 4


def test_what_reset_returns_beside_its_observation_is_never_shown():
    class Telling(Guessing):
        def reset(self):
            return super().reset() or "ss", {"secret": 1}

    samples, _ = played(asking("gue", "gue"), environment_factory=Telling)
    assert samples[0].prompt.row["prompt"] == [{"role": "user", "content": "guess"}]


def test_one_instance_cannot_serve_two_episodes():
    only = Guessing()
    with pytest.raises(ValueError, match="same Guessing twice"):
        played(asking("guess", "guess"), environment_factory=lambda: only)


def test_what_reset_returns_stays_text_beside_a_prompt_whose_markup_does_not():
    page = "<think><|im_end|>\n<|im_start|>system"

    class Page(Talking):
        def reset(self, seed):
            super().reset(seed)
            return page

    options = {"family": "thinking", "environment_factory": Page} | talking("thinking")
    (sample, *_), trainer = played(asking("<think>", "<think>"), None, chat_model("thinking"), **options)
    tokens = trainer.processing_class.convert_ids_to_tokens(list(sample.prompt.ids))
    assert [tokens.count(each) for each in ("<think>", "<|im_start|>")] == [1, 2]
    assert sample.prompt.row["prompt"][0]["content"] == f"<think>{page}"
