import importlib.metadata
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import umbel.generation.vllm.server
import umbel.report
from tests.support.models import tiny_model, tiny_tokenizer
from umbel.cli import main
from umbel.cli.train import COMMANDS

WITHOUT_HEAVY_IMPORTS = (
    "import runpy, sys; sys.modules.update(torch=None, transformers=None, datasets=None); "
    "runpy.run_module('umbel', run_name='__main__')"
)


def printed(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(arguments)
    return capsys.readouterr().out


@pytest.mark.parametrize(("command", "word"), [([], "minillm"), (["grpo"], "--help-all")])
def test_help_loads_nothing_heavy(command, word):
    arguments = [sys.executable, "-c", WITHOUT_HEAVY_IMPORTS, *command, "--help"]
    assert word in subprocess.run(arguments, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("command", COMMANDS)
def test_the_short_help_names_only_real_flags(command, capsys):
    short, full = (
        set(re.findall(r"--[a-z_]+\b(?!-)", printed(capsys, command, flag))) for flag in ("--help", "--help-all")
    )
    assert "--dataset_name" in short and short < full


def test_env(capsys):
    main(["env"])
    text = capsys.readouterr().out
    assert re.search(rf"torch +{torch.__version__.partition('+')[0]}", text) and "vLLM in process" in text


@pytest.mark.parametrize(
    ("name", "flags", "engine"), [("llama", [], "on"), ("bloom-alibi", ["--use_peft"], "off, because")]
)
def test_check_reports_the_fast_paths_and_a_step(tmp_path, capsys, name, flags, engine):
    for part in (tiny_model(name), tiny_tokenizer()):
        part.save_pretrained(tmp_path)
    files = sorted(tmp_path.iterdir())
    main(["check", str(tmp_path), "--use_cpu", *flags])

    text = capsys.readouterr().out
    assert text.startswith("Machine\n") and sorted(tmp_path.iterdir()) == files
    assert re.search(rf"\n  engine +{engine}", text) and re.search("cuda_graphs +off, because it needs", text)
    assert float(re.search(r"gradient norm +(\S+)", text)[1]) > 0 and re.search(r"warm step +\d+\.\d+ s", text)


def test_check_reports_a_failure_as_text(tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["check", str(tmp_path / "absent\x1b[2J")])
    text = capsys.readouterr().out
    assert "\nFailure\n" in text and "Packages" in text and "\x1b" not in text


@pytest.mark.parametrize(("flags", "value"), [(["--data-parallel-size", "2"], None), (["--enable-lora"], "1")])
def test_serve_allows_adapters_only_on_request(monkeypatch, flags, value):
    started = []
    monkeypatch.setattr("importlib.util.find_spec", lambda name: True)
    monkeypatch.setattr("os.execve", lambda *arguments: started.extend(arguments))
    main(["serve", "a/model", *flags])
    assert started[1][-len(flags) :] == flags and started[2].get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") == value


def test_the_version_is_the_installed_one():
    assert umbel.__version__ == importlib.metadata.version("umbel")


def test_report_passes_its_runs_on(monkeypatch):
    calls = []
    monkeypatch.setattr(umbel.report, "write_report", lambda *arguments: calls.append(arguments))
    main(["report", "a", "b"])
    main(["report", "a", "--output", "a.html"])
    assert calls == [([Path("a"), Path("b")], Path("report.html")), ([Path("a")], Path("a.html"))]


def test_report_on_what_is_no_run(tmp_path):
    with pytest.raises(SystemExit, match=r"^Error: .*absent"):
        main(["report", str(tmp_path / "absent"), "--output", str(tmp_path / "report.html")])


def test_an_unknown_flag_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["report", "a", "--title", "b"])
    assert "unrecognized arguments: --title" in capsys.readouterr().err
