"""Environments by name: the real generators of reasoning-gym, and real OpenEnv servers on 127.0.0.1."""

import asyncio
import copy
import inspect
import json
import os
import re
import socket
import sys
import threading
import time
from pathlib import Path

os.environ |= {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off", "HF_HUB_DISABLE_TELEMETRY": "1"}

import pytest
import reasoning_gym
import torch
import uvicorn
from fastmcp import FastMCP
from openenv.core import GenericEnvClient
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation
from safetensors.torch import load_file

from tests.support.agents import agent_trainer, asking, assert_one_step_matches, chat_model, played, talking
from tests.support.chats import chat_tokenizer
from tests.support.training import samples_of
from umbel import MCPTools, OpenEnv, ReasoningGym
from umbel.cli import main
from umbel.environments import openenv_server
from umbel.environments import reasoning_gym as tasks
from umbel.environments.openenv import OpenEnvTextSession
from umbel.environments.safe_answers import is_safe_for

SUMS = "reasoning_gym:chain_sum(size=16, test_size=4, max_terms=2, max_digits=1, instruction='')"
EVALUATING = {
    *("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"),
    *("countdown", "puzzle24", "simple_integration", "intermediate_integration", "polynomial_multiplication"),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    chat_model(max_position_embeddings=1024).save_pretrained(folder)
    chat_tokenizer().save_pretrained(folder)
    return ["--model_name_or_path", str(folder), "--use_cpu", "--bf16", "false", "--max_completion_length", "24"]


def grpo(model, folder, *flags):
    batch = ["--per_device_train_batch_size", "16", "--num_generations", "8", "--logging_steps", "1"]
    main(["grpo", *model, "--output_dir", str(folder), "--disable_tqdm", "true", *batch, *flags])


def questions(rows):
    return [row["problem"]["entry"]["question"] for row in rows]


def reward(row, reply):
    return tasks.reasoning_gym_reward([[{"role": "assistant", "content": reply}]], [row["problem"]])[0]


def test_the_splits_share_no_question_whatever_the_seed(caplog):
    small = {"min_terms": 2, "max_terms": 2, "max_digits": 1}  # There are 200 such questions.
    train, test = ReasoningGym("chain_sum", **small).rows(), ReasoningGym("chain_sum", seed=1, **small).rows("test")
    assert len(set(questions(train + test))) == len(train + test) == 200
    assert f"gave only {len(test)} different test questions" in caplog.text
    first, again, other = (questions(ReasoningGym("chain_sum", size=50, seed=seed).rows()) for seed in (0, 0, 1))
    assert first == again and len(set(first) & set(other)) < 5


def test_only_the_extracted_answer_is_scored():
    (row,) = ReasoningGym("chain_sum", size=1).rows()
    row["problem"]["entry"]["answer"] = "1200"
    right = ["1200", "900+300 = 1,200.", "<answer>7</answer> No, <answer> 1200 </answer> 3", "1500-1200"]
    wrong = ["", "12000", "-1200", "1200 or 7", "<answer>1200 7</answer>", "<think><answer>1200</answer></think>No"]
    assert [reward(row, reply) for reply in right + wrong] == [1] * len(right) + [0] * len(wrong)
    (row,) = ReasoningGym("spell_backward", size=1).rows()
    word = row["problem"]["entry"]["answer"]
    assert [reward(row, reply) for reply in (word, f"<answer>{word}</answer>", f"{word} or not")] == [1, 1, 0]


def test_rows_of_other_datasets_are_not_scored():
    assert tasks.reasoning_gym_reward(["1"]) == tasks.reasoning_gym_reward(["1"], ["What is 1?"]) == [None]


def test_each_entry_reaches_its_scorer_unchanged(monkeypatch):
    rows = [row for task in ("chain_sum", "complex_arithmetic") for row in ReasoningGym(task, size=1).rows()]
    entries, seen = copy.deepcopy([row["problem"]["entry"] for row in rows]), []
    assert json.loads(json.dumps(entries)) != entries  # They hold tuples.
    monkeypatch.setattr(tasks, "_scorer", lambda *_: lambda answer, entry: seen.append(entry) or 1)
    agent_trainer(rows, tasks.reasoning_gym_reward, chat_model(), max_completion_length=8).train()
    assert seen == [entries[0]] * 4 + [entries[1]] * 4


@pytest.mark.parametrize("task", sorted(EVALUATING))
def test_a_scorer_never_runs_the_models_text(task, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    (row,) = ReasoningGym(task, size=1).rows()
    entry, marker = row["problem"]["entry"], tmp_path / "ran"
    code = f"open({str(marker)!r}, 'w').close()"
    assert reward(row, f"<answer>{code}</answer>") == 0 and not marker.exists()
    assert reward(row, f"<answer>{entry['answer']}</answer>") == 1
    score = reasoning_gym.create_dataset(task, size=1, seed=0).score_answer
    assert is_safe_for(score, entry["answer"]) or entry["answer"].isalpha()
    assert not any(
        is_safe_for(score, each) for each in ("9**9**9**9", "9**(9999*9999)", "(9**99)**99", "x.n", "exit()")
    )
    score(code, entry)
    assert marker.exists()  # Without the guard, it does run.


def test_no_other_scorer_evaluates_text():
    """If a release of reasoning-gym adds a file here, check whether its scorer passes the answer to that call."""
    calls = re.compile(r"(?<![\w.])(eval|exec)\(|\b(parse_expr|sympify)\(")
    files = {path.stem for path in Path(reasoning_gym.__file__).parent.rglob("*.py") if calls.search(path.read_text())}
    harmless = {"basic_arithmetic", "bitwise_arithmetic", "codeio", "number_sorting", "propositional_logic"}
    assert files == EVALUATING | harmless | {"generators_00_49", "generators_50_99"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["reasoning_gym:chain_sun"], "no task 'chain_sun'. Did you mean 'chain_sum'"),
        (["reasoning_gym:chain_sum(max_term=3)"], "no option 'max_term'. Did you mean 'max_terms'"),
        (["reasoning_gym:chain_sum(max_terms=0)"], "does not accept the options.*max_terms must be"),
        (["reasoning_gym:chain_sum(size=0)"], "`size` is 0"),
        (["reasoning_gym:ransom_note"], "PYTHONHASHSEED=0"),
        ([SUMS, "--dataset_config", "hard"], "`dataset_config` does not apply"),
        ([SUMS, "--dataset_train_split", "all"], "split"),
    ],
)
def test_a_mistake_in_a_task_is_named(model, tmp_path, flags, message, monkeypatch):
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    with pytest.raises(SystemExit, match=message):
        grpo(model, tmp_path, "--dataset_name", *flags)


def test_a_missing_extra_is_named(monkeypatch):
    for module, cached in (("reasoning_gym", tasks._library), ("openenv.core", openenv_server._client_class)):
        monkeypatch.setitem(sys.modules, module, None)
        cached.cache_clear()
    with pytest.raises(ImportError, match=re.escape('pip install ".[reasoning-gym]"')):
        ReasoningGym("chain_sum")
    with pytest.raises(ImportError, match=re.escape('pip install ".[openenv]"')):
        openenv_server._client_class()


def test_the_old_mcp_that_openenv_installs_is_named():
    with pytest.raises(ImportError, match="`openenv` extra holds mcp below 2"):
        MCPTools("python", "server.py")


def test_a_task_trains_and_resumes_from_one_command(model, tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "_is_correct", lambda reply, _: sum(map(ord, reply)) % 2)  # This model cannot add.
    flags = ["--dataset_name", SUMS, "--max_steps", "2", "--save_steps", "1", "--learning_rate", "0.01", "--do_eval"]
    grpo(model, tmp_path / "whole", *flags)
    grpo(model, tmp_path / "resumed", *flags, "--resume_from_checkpoint", str(tmp_path / "whole/checkpoint-1"))
    half, whole, resumed = (
        load_file(tmp_path / name / "model.safetensors") for name in ("whole/checkpoint-1", "whole", "resumed")
    )
    assert all(torch.equal(whole[name], resumed[name]) for name in whole)
    assert not all(torch.equal(whole[name], half[name]) for name in whole)


def test_the_other_commands_take_a_task(model, tmp_path, capsys, monkeypatch):
    with pytest.raises(SystemExit, match=r"^0$"):
        grpo(model, tmp_path, "--dataset_name", SUMS, "--dry_run")
    assert "reasoning_gym_reward" in capsys.readouterr().out
    seen, task = set(), ReasoningGym("chain_sum", size=16, test_size=4, max_terms=2, max_digits=1)
    monkeypatch.setattr(tasks, "_is_correct", lambda _, problem: bool(seen.add(problem["entry"]["question"])))
    main(["eval", *model, "--dataset_name", SUMS, "--num_generations", "1"])
    assert seen == set(questions(task.rows("test")))
    main(["generate", *model, "--dataset_name", SUMS, "--num_generations", "1", "--output", str(tmp_path / "a.jsonl")])
    with pytest.raises(SystemExit, match=r"Write a \.jsonl"):
        main(["generate", *model, "--dataset_name", SUMS, "--output", str(tmp_path / "a.parquet")])
    written = [json.loads(line) for line in (tmp_path / "a.jsonl").read_text().splitlines()]
    assert [row["prompt"][0]["content"] for row in written] == questions(task.rows())


def test_the_script_in_the_docs(model, tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/environments.md").read_text()
    (code,), names = re.findall(r"```python\n(.*?)```", page, re.DOTALL), {}
    monkeypatch.chdir(tmp_path)
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model[1]).replace("max_steps=2", "max_steps=1"), names)
    assert names["trainer"].state.global_step == 1


class Said(Action):
    """A."""

    message: str


class Number(Action):
    """A."""

    n: int


class Seen(Observation):
    text: str


class Game(Environment):
    """Two steps, of which the first has a null reward. A step without a reset would be rewarded like any other."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    state, steps = State(), 0

    def reset(self, seed=None, number=None):
        self.steps = 0
        return Seen(text="" if number is not None else f"task {seed % 100}", metadata={"secret": 7})

    def step(self, action):
        self.steps += 1
        score = action.n if isinstance(action, Number) else sum(map(ord, action.message)) % 7
        return Seen(text="more", reward=score if self.steps == 2 else None, done=self.steps == 2)


class Tools(MCPEnvironment):
    state = State()

    def __init__(self):
        server = FastMCP("tools")

        @server.tool
        def peek(n: int) -> str:
            """A."""
            if n == 2:
                raise ValueError("not two")
            return f"v{n}"

        super().__init__(server)

    def reset(self, **_):
        return Observation(metadata={"status": "ready"})

    def _step_impl(self, action, **_):
        raise NotImplementedError


class Served:
    def __init__(self, environment, action, observation=Seen, sessions=None):
        self._app = lambda: create_fastapi_app(environment, action, observation, max_concurrent_envs=self.sessions)
        self.port, self.sessions = 0, sessions

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", self.port))
        self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"
        self._server = uvicorn.Server(uvicorn.Config(self._app(), log_config=None, log_level="critical"))
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        while not self._server.started and self._thread.is_alive():
            time.sleep(0.01)
        return self

    def __exit__(self, *_):
        self._server.should_exit = True
        self._thread.join()


def text_trainer(server, rows=None, max_wait=20, **options):
    factory = OpenEnv(server.url, text_field="message", max_wait=max_wait)
    return agent_trainer(rows, model=chat_model(), environment_factory=factory, **talking() | options)


def endings(trainer):
    return [sample.transcript.ending for groups in trainer.rollouts for sample in samples_of(groups)]


def test_a_server_with_one_session_serves_every_episode(caplog):
    with Served(Game, Said) as server:
        trainer = text_trainer(server, tool_concurrency=1)  # An episode that waits must not use up the one call.
        trainer.train()
    assert endings(trainer) == ["environment"] * 8 and "max_concurrent_envs" in caplog.text
    for group in trainer.rollouts[0]:
        (task,) = {sample.prompt.row["prompt"][-1]["content"] for sample in group.samples}
        assert re.fullmatch(r"task \d+", task)
        for sample in group.samples:
            _, seen, last, _ = sample.transcript.messages
            assert seen["content"] == "more" and sample.reward == sum(map(ord, last["content"])) % 7
    assert_one_step_matches(trainer)


def test_prefetched_episodes_leave_an_evaluation_its_session():
    with Served(Game, Said) as server:
        options = {"max_steps": 2, "per_device_train_batch_size": 4, "per_device_eval_batch_size": 4}
        options |= {"max_staleness": 1, "eval_strategy": "steps", "eval_steps": 1}
        trainer = text_trainer(server, extra={"eval_dataset": asking("hi")}, **options)
        trainer.train()
    assert set(endings(trainer)) == {"environment"}
    name = "eval_episodes/ended/environment"
    assert [entry[name] for entry in trainer.state.log_history if name in entry] == [1, 1]


def test_a_restart_costs_only_the_episodes_in_flight(monkeypatch):
    step, waiting, restarted = OpenEnvTextSession.step, [], asyncio.Event()

    async def step_after_a_restart(self, reply) -> tuple:
        waiting.append(self)
        if len(waiting) == 2:
            server.sessions = 16  # There is then room for a client that reconnects in the middle of its episode.
            await asyncio.to_thread(lambda: (server.__exit__(), time.sleep(0.6), server.__enter__()))
            restarted.set()
        await restarted.wait()
        return await step(self, reply)

    monkeypatch.setattr(OpenEnvTextSession, "step", step_after_a_restart)
    with Served(Game, Said, sessions=2) as server:
        trainer = text_trainer(server, max_steps=2)
        trainer.train()
    assert sorted(endings(trainer)[:8]) == ["crashed"] * 2 + ["environment"] * 6
    assert endings(trainer)[8:] == ["environment"] * 8


def test_a_server_that_stays_full_or_down_stops_the_run():
    with Served(Game, Said) as server:
        full, down = text_trainer(server, max_wait=0.2), text_trainer(server, max_wait=0.2)
        with GenericEnvClient(server.url).sync() as other, pytest.raises(RuntimeError, match="Close its other clients"):
            other.reset(seed=0)
            full.train()
    with pytest.raises(RuntimeError, match="Restart it"):
        down.train()


def test_the_client_still_has_the_private_method_that_is_overridden():
    assert "_ensure_connected()" in inspect.getsource(GenericEnvClient._send)


def test_the_action_schema_becomes_a_tool():
    with Served(Game, Number, sessions=8) as server:
        samples, trainer = played(asking("step", "step"), environment_factory=OpenEnv(server.url))
    parameters = samples[0].transcript.tools[0]["function"]["parameters"]
    assert list(parameters["properties"]) == parameters["required"] == ["n"]
    for sample in samples:
        _, result, last, _ = sample.transcript.messages
        assert result["content"] == "more" and sample.reward == last["tool_calls"][0]["function"]["arguments"]["n"]
    assert_one_step_matches(trainer)


def test_mcp_tools_are_listed_and_called():
    with Served(Tools, CallToolAction, CallToolObservation) as server:
        samples, _ = played(asking("peek", "peek"), environment_factory=OpenEnv(server.url))
    results = {
        call["tool_calls"][0]["function"]["arguments"]["n"]: result["content"]
        for call, result, _ in (sample.transcript.messages for sample in samples)
    }
    assert "not two" in results.pop(2) and results and all(text == f"v{n}" for n, text in results.items())
    assert [sample.reward for sample in samples] == [0] * 8


def test_an_invalid_action_is_the_policys_fault():
    with Served(Game, Said, sessions=8) as server:
        samples, _ = played(asking("step", "step"), environment_factory=OpenEnv(server.url))
    assert all("VALIDATION_ERROR" in sample.transcript.messages[1]["content"] for sample in samples)
    assert {sample.transcript.ending for sample in samples} == {"answered"}


def test_a_server_by_name_on_the_command_line(model, tmp_path):
    def run(options):
        grpo(
            model, tmp_path, "--environment", f"openenv:{server.url}{options}", "--max_steps", "1", "--save_steps", "1"
        )

    with Served(Game, Said, sessions=16) as server:
        run("(text_field='message', headers={'Authorization': 'Bearer Zq81Kk20Lm93'})")
        with pytest.raises(SystemExit, match="Did you mean 'message'"):
            run("(text_field='mesage')")
        with pytest.raises(SystemExit, match="Did you mean 'text'"):
            run("(observation_fields=['txt'])")
    state = json.loads((tmp_path / "checkpoint-1/trainer_state.json").read_text())
    assert state["log_history"][0]["episodes/ended/crashed"] == 0 and "reward" in state["log_history"][0]
    assert not any(b"Zq81Kk20Lm93" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    with pytest.raises(SystemExit, match="No OpenEnv server answers"):
        run("")
    with pytest.raises(ValueError, match="Start the server yourself"):
        OpenEnv("owner/space")
