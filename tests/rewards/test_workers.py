"""Reward functions and tools in worker processes.

The functions are closures, so that they are sent by value and the workers need not import torch with this module.
"""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.agents import Guessing, agent_trainer, asking, by_argument, played, tool
from tests.support.models import flat
from tests.support.training import logged, make_config, make_trainer, samples_of, train
from umbel import EnvironmentCrashError, GRPOConfig, RewardError, Tool
from umbel.episodes.tools import ToolSource
from umbel.rewards.calls import CallPolicy
from umbel.rewards.faults import is_infrastructure
from umbel.rewards.runner import RewardBatch, RewardRunner
from umbel.rewards.workers import Workers
from umbel.scripts.user_code import Reference

FAULTS = {
    "loop": "no result within",
    "allocate": "more memory than `worker_memory_gb` = 0.25",
    "allocate_in_a_child": "more memory than `worker_memory_gb` = 0.25",
    "exit": "exited with status 7",
    "segfault": "ended by signal 11",
}
# The bound protects the machine if the limit does not work.
ALLOCATE = "import time\nheld = [(b'x' * 2**23, time.sleep(0.002)) for _ in range(128)]\ntime.sleep(60)"


def misbehaving(fault, file):
    """A function that starts two processes, one outside its session, lists them and itself in `file`, and fails."""

    def misbehave():
        children = [subprocess.Popen(["sleep", "60"], start_new_session=each) for each in (False, True)]
        with open(file, "a") as listed:
            print(os.getpid(), os.getppid(), *(child.pid for child in children), file=listed)
        if fault == "loop":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            sum(range(10**11))  # This holds the GIL.
        elif fault == "allocate":
            exec(ALLOCATE, {})
        elif fault == "allocate_in_a_child":
            subprocess.run([sys.executable, "-c", ALLOCATE])
        elif fault == "segfault":
            os.kill(os.getpid(), signal.SIGSEGV)
        os._exit(7)

    return misbehave


def survivors(file):
    pids = list(map(int, file.read_text().split()))
    assert pids
    return list(filter(psutil.pid_exists, pids))


def run(function, workers, count=4, **policy):
    workers.add(function, "It")
    batch = RewardBatch({"n": list(range(count))}, lambda _: {}, range(count))
    return RewardRunner([function]).run(batch, CallPolicy(workers=workers, **policy))


@pytest.fixture(scope="module")
def workers():
    with closing(Workers(2, 0.25)) as workers:
        yield workers


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_reward_costs_one_sample_and_leaves_no_process(fault, workers, tmp_path):
    misbehave = misbehaving(fault, tmp_path / "pids")
    values, [errors], _ = run(
        lambda n: [misbehave() if each == 2 else each + 1 for each in n],
        workers,
        on_failure="skip",
        timeout=1 if fault == "loop" else 20,
    )
    assert values[:, 0].nan_to_num(-1).tolist() == [1, 2, -1, 4]
    assert list(errors) == [2] and FAULTS[fault] in str(errors[2]) and not is_infrastructure(errors[2])
    assert survivors(tmp_path / "pids") == []


def test_workers_make_a_failure_cost_one_sample_by_default():
    chosen = [{}, {"worker_processes": 1}, {"worker_processes": 1, "reward_failure": "raise"}]
    assert [GRPOConfig(**each).reward_policy.on_failure for each in chosen] == ["raise", "penalize", "raise"]


def test_a_crash_that_stops_the_run_names_its_row(workers):
    with pytest.raises(RewardError, match="on row 2: The worker process exited with status 0"):
        run(lambda n: os._exit(0) if 2 in n else n, workers)


def test_a_training_run_penalizes_only_the_sample_that_crashed(tmp_path):
    misbehave, victim = misbehaving("exit", tmp_path / "pids"), samples_of(train().rollouts[0])[1].completion.ids

    def reward(completion_ids):
        with open(tmp_path / "pids", "a") as listed:
            print(os.getpid(), file=listed)
        return [misbehave() if ids == list(victim) else 2.0 for ids in completion_ids]

    trainer = train(rewards=reward, worker_processes=1, reward_failure="penalize")
    assert [sample.reward for sample in samples_of(trainer.rollouts[0])] == [2, 0, 2, 2, 2, 2, 2, 2]
    assert survivors(tmp_path / "pids") == []


@pytest.mark.parametrize("fault", ["loop", "allocate", "exit"])
def test_a_faulty_tool_fails_only_its_own_call_and_leaves_no_process(fault, tmp_path):
    misbehave = misbehaving(fault, tmp_path / "pids")
    tools = [tool("hang", lambda n: misbehave()), tool("peek", lambda n: "seen")]
    options = {"worker_processes": 2, "worker_memory_gb": 0.25, "tool_timeout": 1 if fault == "loop" else 20}
    sizes = {"num_generations": 2, "per_device_train_batch_size": 4}
    samples, trainer = played(asking("hang", "peek"), lambda prompts: [1] * 4, tools=tools, **options, **sizes)
    results = [sample.transcript.messages[1]["content"] for sample in samples]
    assert all(FAULTS[fault] in each for each in results[:2]) and results[2:] == ["seen", "seen"]
    assert logged(trainer, "tools/failure_frequency") == [pytest.approx(0.5)]
    assert survivors(tmp_path / "pids") == []


@pytest.mark.parametrize("options", [{}, {"reward_batch_size": 2, "max_staleness": 1}], ids=["plain", "background"])
def test_a_run_without_faults_equals_one_without_workers(options):
    def spread(completion_ids, trainer_state, log_metric, log_extra, **_):
        log_metric("pid", os.getpid() != main)
        log_metric("steps", trainer_state.max_steps)
        log_extra("lengths", list(map(len, completion_ids)))
        return [sum(ids) % 7 / len(completion_ids) for ids in completion_ids]

    async def later(number):
        await asyncio.sleep(0)
        return [each / 3 or None for each in number]

    main = os.getpid()
    here, there = (train(rewards=[spread, later], max_steps=2, worker_processes=n, **options) for n in (0, 2))
    assert (logged(here, "pid"), logged(there, "pid"), logged(there, "steps")) == ([0, 0], [1, 1], [2, 2])
    assert logged(there, "reward") == logged(here, "reward")
    assert torch.equal(flat(there.model.parameters()), flat(here.model.parameters()))
    assert all(each.extras["lengths"] == each.completion.length for each in samples_of(there.rollouts[1]))


def test_episodes_without_faults_equal_those_without_workers():
    async def add(n):
        return [n, 10]

    tools = [tool("peek", lambda n: 1 / (n - 2)), tool("add", add)]

    def outcome(**options):
        samples, trainer = played(
            asking("both", "peek"), lambda completions: [len(str(each)) for each in completions], tools=tools, **options
        )
        return [(each.transcript.messages, each.reward) for each in samples], flat(trainer.model.parameters()).tolist()

    assert outcome(worker_processes=2) == outcome()


def test_what_needs_live_objects_stays_in_the_main_process():
    class Server(ToolSource):
        def tools(self):
            return [Tool.of(tool("peek", lambda n: seen.add("server")))]

        def close(self):
            pass

    def of_environments(environments):
        return [len(each.guesses) for each in environments]

    def opted_out(prompts):
        seen.add("reward")
        return [0] * len(prompts)

    seen, opted_out.in_main_process = set(), True
    agent = {"tools": [Server()], "environment_factory": Guessing, "worker_processes": 1}
    with pytest.warns(UserWarning, match="`worker_processes=1` has no effect without"):
        samples, _ = played(asking("guess", "peek"), [of_environments, opted_out], **agent)
    assert seen == {"server", "reward"} and all(each.reward >= 1 for each in samples[:4])


def test_environments_that_are_read_from_kwargs_give_a_clear_error():
    with pytest.raises(RewardError, match="`environments` cannot be read in a worker process"):
        played(
            asking("guess", "hi"),
            lambda **kw: list(kw["environments"]),
            environment_factory=Guessing,
            reward_failure="raise",
            worker_processes=1,
        )


def test_calls_overlap_up_to_the_number_of_workers(workers, tmp_path):
    def meet(n):
        (tmp_path / str(os.getpid())).touch()
        while len(os.listdir(tmp_path)) < 2:
            time.sleep(0.01)
        return [os.getpid()]

    assert len(run(meet, workers, count=8, batch_size=1, timeout=10).values.unique()) == 2


def test_an_error_keeps_its_name_its_traceback_and_whose_fault_it_is(workers):
    class Refused(Exception):
        def __init__(self, *, status):
            super().__init__(f"status {status}")
            self.status = status

    def judge(n):
        if n[0] < 2:
            raise Refused(status=[503, 404][n[0]])
        if n[0] == 2:
            raise ValueError("no judge") from ConnectionRefusedError()
        raise ConnectionError("no host") from socket.gaierror(socket.EAI_NONAME, "unknown")

    errors = [each for _, each in sorted(run(judge, workers, batch_size=1, on_failure="skip").errors[0].items())]
    assert [(type(each).__name__, str(each), is_infrastructure(each)) for each in errors] == [
        ("Refused", "status 503", True),
        ("Refused", "status 404", False),
        ("ValueError", "no judge", True),
        ("ConnectionError", "no host", False),
    ]
    assert "in judge" in str(errors[0].__cause__)


@pytest.mark.parametrize("name", ["importable_reward.py", "not-importable.py"])
def test_a_function_from_a_file_may_use_what_cannot_be_pickled(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    code = (
        "import threading\nlock = threading.Lock()\ndef double(n):\n    with lock:\n        return [2 * k for k in n]"
    )
    (tmp_path / name).write_text(code)
    with closing(Workers(1)) as workers:
        values = run(Reference.parse(f"{tmp_path / name}:double", "reward").load(), workers).values
    assert values[:, 0].tolist() == [0, 2, 4, 6]


def test_a_reward_may_start_processes_with_multiprocessing(workers):
    def reward(n):
        import multiprocessing

        (child := multiprocessing.Process(target=time.sleep, args=(60,))).start()
        time.sleep(0.2)
        child.terminate()
        child.join(5)
        return [child.exitcode]

    assert run(reward, workers, count=1).values.item() == -signal.SIGTERM


def test_a_reward_that_forks_answers_only_once(workers):
    def reward(n):
        if child := os.fork():
            with suppress(psutil.TimeoutExpired):
                psutil.Process(child).wait(1)
        return n if child else [-1]

    assert run(reward, workers, batch_size=1, concurrency=1).values[:, 0].tolist() == [0, 1, 2, 3]


def test_a_worker_starts_without_the_trainers_libraries(workers):
    assert run(lambda n: [name in sys.modules for name in ("torch", "numpy")], workers, 2).values.sum() == 0


SCRIPT = """
import os, subprocess, sys
from umbel.rewards.workers import Workers

print("started", flush=True)
FACTOR = 3

def triple(n):
    return FACTOR * n

def spin():
    print(os.getpid(), os.getppid(), subprocess.Popen(["sleep", "60"]).pid, flush=True)
    sum(range(10**11))

workers = Workers(1)
workers.add(triple, "")
workers.add(spin, "")
print(workers.call(triple, {"n": 2}, None, "").result, flush=True)
workers.call(spin, {}, None, "")
"""


def test_an_unguarded_script_runs_once_and_its_workers_end_when_it_is_killed(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    with subprocess.Popen([sys.executable, tmp_path / "train.py"], stdout=subprocess.PIPE, env=environment) as script:
        try:
            assert [script.stdout.readline() for _ in range(2)] == [b"started\n", b"6\n"]
            processes = [psutil.Process(int(pid)) for pid in script.stdout.readline().split()]
        finally:
            script.kill()

    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 10
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert len(processes) == 3 and not any(map(is_running, processes))


def test_closing_ends_a_running_call_without_blaming_the_policy(tmp_path):
    workers, spin = Workers(1), misbehaving("loop", file := tmp_path / "pids")

    def close():
        while not (file.exists() and file.read_text()):
            time.sleep(0.02)
        workers.close()

    (closer := threading.Thread(target=close, daemon=True)).start()
    errors = run(lambda n: spin(), workers, on_failure="penalize", timeout=10).errors[0]
    closer.join()
    assert list(map(type, errors.values())) == [EnvironmentCrashError] * 4 and survivors(file) == []


def test_what_cannot_be_pickled_is_refused_when_the_trainer_is_built():
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"The reward function '<lambda>' cannot be pickled.*in_main_process"):
        make_trainer(rewards=lambda prompts: lock, worker_processes=1)
    with pytest.raises(TypeError, match="The tool 'peek' cannot be pickled"):
        agent_trainer(asking("peek", "hi"), by_argument, tools=[tool("peek", lambda n: lock)], worker_processes=1)


def test_a_result_that_cannot_be_pickled_gives_a_clear_error(workers):
    with pytest.raises(RewardError, match="The function's result cannot be pickled"):
        run(lambda n: (each for each in n), workers)


def test_a_memory_limit_too_low_to_load_the_function_is_not_the_policys_fault():
    with closing(Workers(1, 0.001)) as workers:
        error = run(lambda n, model=torch.nn.Identity: n, workers, on_failure="penalize").errors[0][0]
    assert "While loading" in str(error) and "`worker_memory_gb` = 0.001" in str(error) and is_infrastructure(error)


@pytest.mark.parametrize(
    ("name", "value"),
    [("worker_processes", each) for each in (-1, 1.5, "2", None)]
    + [("worker_memory_gb", each) for each in (0, -1, float("nan"), "1GB")],
)
def test_a_bad_value_is_refused(name, value):
    with pytest.raises(ValueError, match=f"`{name}` is {value!r}, but must be"):
        make_config(**{"worker_processes": 1, name: value})


def test_a_memory_limit_without_workers_warns():
    with pytest.warns(UserWarning, match="no effect without `worker_processes`"):
        make_config(worker_memory_gb=1)
