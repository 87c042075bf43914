"""`--tools`, `--environment` and `--harness`."""

from pathlib import Path

import pytest

from tests.support.agents import player
from tests.support.chats import chat_tokenizer
from umbel import GRPOConfig, KTOConfig
from umbel.cli import main
from umbel.report import read_completions, read_metrics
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
AGENTS = """
from openai import AsyncOpenAI
from tests.support.agents import Talking, peek

def turns(transcripts, **_):
    return [len(transcript.turns) + place for place, transcript in enumerate(transcripts)]

async def play(row, base_url):
    async with AsyncOpenAI(base_url=base_url, api_key="none") as client:
        reply = await client.chat.completions.create(model="policy", messages=[{"role": "user", "content": row["say"]}])
    return len(reply.choices[0].message.content)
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


def trained(command, flags):
    """The logged episodes of one step."""
    for part in (player(), chat_tokenizer()):
        part.save_pretrained("player")
    Path("agents.py").write_text(AGENTS)
    Path("asks.csv").write_text("prompt\npeek\npeek\n")
    Path("says.csv").write_text("say\nhi\nhi\n")
    flags += (
        " --model_name_or_path player --output_dir out --use_cpu --bf16 false --max_steps 1 --logging_steps 1"
        " --per_device_train_batch_size 4 --gradient_accumulation_steps 1 --num_generations 2 --temperature 0.3"
        " --max_completion_length 200 --log_completions"
    )
    main([command, *flags.split()])
    lines = list(read_completions("out"))
    assert len(lines) == 4 and "loss" in next(read_metrics("out"))["metrics"]
    return lines


@pytest.mark.parametrize("command", ["grpo", "kto", "minillm --teacher_model_name_or_path player"])
def test_training_with_a_tool(command, capsys):
    command, _, flags = command.partition(" ")
    for line in trained(
        command, f"{flags} --dataset_name asks.csv --tools agents.py:peek --reward_funcs agents.py:turns"
    ):
        call, result, answer = line["transcript"]["messages"]
        assert (call["calls"][0]["name"], result["name"], answer["turn"], answer["content"]) == (
            "peek",
            "peek",
            2,
            "ok",
        )
    assert "[tool peek]" in capsys.readouterr().out


def test_training_on_an_environment_alone():
    for line in trained("grpo", "--environment agents.py:Talking --max_tool_calling_iterations 2"):
        rewards = [message["reward"] or 0 for message in line["transcript"]["messages"]]
        assert "task " in line["prompt"] and (line["reward"] or 0) == pytest.approx(sum(rewards))


def test_training_with_a_harness():
    for line in trained("grpo", "--dataset_name says.csv --harness agents.py:play"):
        assert line["rewards"] == {"play": len(line["transcript"]["messages"][0]["content"])}
