"""`--tools`, `--environment` and `--harness`."""

from pathlib import Path

import pytest

from umbel import GRPOConfig, KTOConfig
from umbel.scripts import run_training

GAME = """
class Game:
    def __init__(self, level=1):
        self.level = level
def first(): ...
def second(): ...
async def play(row, url): ...
def score(environments, transcripts, **_): ...
def graded(answer, **_): ...
BOTH, GAMES = [first, second], {"easy": Game}
"""


class Built(Exception):
    """It stands for a trainer, and holds what that was given."""

    def __init__(self, **keywords):
        self.keywords = keywords
        raise self


def given(flags, config=GRPOConfig, **defaults):
    Path("game.py").write_text(GAME)
    Path("levels.csv").write_text("level,seed\n1,2\n")
    flags = f"--model_name_or_path model --output_dir out --use_cpu --bf16 false {flags}"
    with pytest.raises(Built) as built:
        run_training(Built, config, flags.split(), **defaults)
    return built.value.keywords


def test_only_what_was_asked_for_is_passed():
    keywords = given("--dataset_name prompts.csv --prompt_column question")
    assert not {"tools", "environment_factory", "harness"} & set(keywords)
    assert keywords["train_dataset"][0]["prompt"] == "say ox"


def test_tools_are_joined_and_make_prompts_chats():
    keywords = given("--dataset_name prompts.csv --prompt_column question --tools game.py:BOTH ./game.py:first")
    first, second, again = keywords["tools"]
    assert (first.__name__, second.__name__, again) == ("first", "second", first)
    assert keywords["train_dataset"][0]["prompt"] == [{"role": "user", "content": "say ox"}]


@pytest.mark.parametrize("config", [GRPOConfig, KTOConfig])
def test_an_environment_needs_no_data_set(config):
    Path("run.yaml").write_text("environment: game.py:Game(level=3)\ntools: game.py:first\nmax_steps: 2")
    keywords = given("--config run.yaml --reward_funcs game.py:score", config)
    make = keywords["environment_factory"]
    assert make().level == 3 and make() is not make()
    assert (keywords["train_dataset"], keywords["eval_dataset"], len(keywords["tools"])) == (None, None, 1)


@pytest.mark.parametrize("flags", ["--environment game.py:GAMES", "--harness game.py:play --as_chat"])
def test_rows_need_no_prompt(flags):
    keywords = given(f"--dataset_name levels.csv {flags}")
    assert (keywords["train_dataset"], keywords["reward_funcs"]) == ([{"level": "1", "seed": "2"}], None)


def test_a_system_prompt_goes_before_what_an_environment_writes():
    [row] = given("--dataset_name levels.csv --environment game.py:Game --system_prompt win")["train_dataset"]
    assert row["prompt"] == [{"role": "system", "content": "win"}, {"role": "user", "content": ""}]


def test_a_scripts_defaults_may_be_objects():
    keywords = given("--max_steps 1", tools=[len], environment=dict, harness=print)
    assert (keywords["tools"], keywords["environment_factory"], keywords["harness"]) == ([len], dict, print)


def test_a_file_that_another_imports_still_runs_once():
    Path("maze_world.py").write_text("class Maze: ...")
    Path("maze_rewards.py").write_text("from maze_world import Maze\ndef kind(**_):\n    return Maze")
    keywords = given("--max_steps 1 --environment maze_world.py:Maze --reward_funcs maze_rewards.py:kind")
    assert keywords["reward_funcs"][0]() is keywords["environment_factory"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tools game.py", "The tool 'game.py' is not known. Give `file.py:name`"),
        ("--tools game.py:frist", "no tool 'frist'. Did you mean 'first'"),
        ("--tools game.py:BOTH(1)", "names no function"),
        ("--harness absent.py:play", "no harness file absent.py"),
        ("--harness game.py:play --max_steps 1", "nothing to train on"),
        ("--tools game.py:first --dataset_name levels.csv", "no column 'prompt'"),
        ("--environment game.py:Game(size=1)", "Write plain values for .level."),
        ("--environment game.py:Game", "Set `--max_steps`"),
        ("--environment game.py:GAMES --max_steps 1", "picks one. Give `--dataset_name`"),
        ("--environment game.py:Game --max_steps 1 --system_prompt win", "there are no rows"),
        ("--environment game.py:Game --max_steps 1 --prompt_column question", "there are no rows"),
        ("--environment game.py:Game --max_steps 1 --reward_funcs game.py:graded", "column 'answer'"),
        ("--environment game.py:Game --max_steps 1 --do_eval", "nothing to evaluate on"),
    ],
)
def test_mistakes(flags, cause):
    with pytest.raises(SystemExit, match=f"^Error: .*{cause}"):
        given(flags)
