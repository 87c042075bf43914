"""The tutorials as written, with their real model, from a wheel in an environment of its own."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.tutorial import write_files
from umbel.data import read_rows
from umbel.report.record import read_record

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def follow(tmp_path_factory):
    """Call it with a page's name to follow that page in a new folder, which it returns."""
    home = tmp_path_factory.mktemp("installed")
    clone, programs = home / "clone", home / "venv/bin"
    environment = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "HF_HUB_OFFLINE")}
    environment["PATH"] = f"{programs}{os.pathsep}{environment['PATH']}"
    environment["OMP_NUM_THREADS"] = "1"  # beside other tests, two threads spend most of their time waiting

    def run(*command, folder=home):
        subprocess.run(command, cwd=folder, env=environment, check=True)

    def follow_page(name):
        (folder := home / name).mkdir()
        for commands in write_files(folder, clone / f"docs/{name}.md"):
            run("bash", "-ec", commands, folder=folder)
        return folder

    shutil.copytree(ROOT, clone, ignore=shutil.ignore_patterns(".*", "outputs", "build", "*.egg-info", "__pycache__"))
    run(sys.executable, "-m", "venv", programs.parent)
    run("pip", "wheel", "-q", "--no-deps", "--wheel-dir", home, clone)
    run("pip", "install", "-q", f"torch=={version('torch')}", f"{next(home.glob('*.whl'))}[peft]")
    return follow_page


def test_the_tutorial_teaches_the_model_to_use_its_tool(follow):
    folder = follow("tutorial")
    assert json.loads((folder / "result.json").read_text())["comparison"]["pass@1"]["low"] > 0
    assert (folder / "report.html").exists() and not (folder / "agent/adapter_config.json").exists()


def test_the_second_tutorial_makes_data_survives_a_kill_and_compares_runs(follow):
    folder = follow("experiments")
    hard, passed = (read_rows(folder / name) for name in ("hard.jsonl", "passed.jsonl"))
    assert max(row["pass_rate"] for row in hard) <= 0.75
    assert all(eval(row["completion"][0]["content"], {"__builtins__": {}}) == row["solution"] for row in passed)
    record = read_record(folder / "grpo")
    assert (record["step"], record["parent"]["id"]) == (3, read_record(folder / "sft")["id"])
    assert "checkpoint-2" in (folder / "result.json").read_text() and (folder / "report.html").exists()
