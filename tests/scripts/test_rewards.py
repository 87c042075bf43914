from pathlib import Path

import pytest

from umbel.rewards import accuracy_reward
from umbel.scripts.rewards import load_reward

SHARED_STATE = """
from beside_the_rewards import STEP
calls = []
def count(**_):
    calls.append(STEP)
def scaled(by):
    return lambda **_: by * sum(calls)
"""


def test_built_ins_and_models():
    assert load_reward("accuracy_reward") is accuracy_reward
    assert load_reward("get_repetition_penalty_reward")([[1] * 4]) == [-0.5]
    assert load_reward("get_soft_overlong_punishment(10, soft_punish_cache=4)")([[1] * 7]) == [-0.25]
    assert [load_reward(name) for name in ("model", "some/model")] == ["model", "some/model"]


@pytest.mark.parametrize("source", ["judges.short.scaled(by=3)", "judges.short:scaled(3)"])
def test_a_dotted_path(source):
    Path("judges").mkdir()
    Path("judges/short.py").write_text("def scaled(by):\n    return lambda **_: by")
    assert load_reward(source)() == 3
    assert load_reward("umbel.rewards.accuracy_reward") is accuracy_reward


def test_a_file_runs_once_and_imports_its_neighbours():
    Path("beside_the_rewards.py").write_text("STEP = 2")
    Path("mine.py").write_text(SHARED_STATE)
    load_reward("mine.py:count")()
    assert load_reward("./mine.py:scaled(by=3)")() == 6


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("acuracy_reward", "Did you mean 'accuracy_reward'"),
        ("./scores.py", "Give `file.py:function`"),
        ("scores.py:sprad", "no reward 'sprad'. Did you mean 'spread'"),
        ("scores.py:__name__", "Name a function"),
        ("absent.spread", "cannot be imported"),
        ("absent.py:spread", "no reward file absent.py"),
        ("broken.py:spread", "broken.py, line 2, raised ZeroDivisionError"),
        ("get_cosine_scaled_reward", "missing a required argument: 'max_len'"),
        ("get_cosine_scaled_reward(long)", "Write plain values"),
    ],
)
def test_mistakes(source, cause):
    Path("broken.py").write_text("\n1 / 0")
    with pytest.raises((TypeError, ValueError, FileNotFoundError, ImportError), match=cause):
        load_reward(source)
