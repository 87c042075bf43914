"""Episodes in the files, the terminal and the trackers."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

from tests.report.runs import HOSTILE, SPELT_OUT, episode, look_up
from umbel.report.console import print_completions
from umbel.report.trackers import send_completions
from umbel.transcript import Transcript


def printed(transcript, capsys, monkeypatch):
    """The lines of the table's middle column."""
    monkeypatch.setenv("COLUMNS", "400")
    print_completions("title", [episode(transcript)])
    rows = [line.split("│") for line in capsys.readouterr().out.splitlines()]
    return [row[2][1:].rstrip() for row in rows if len(row) == 5 and row[2].strip()]


def test_the_manuals_episode(capsys, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/watching.md").read_text(encoding="utf-8")
    lines = (
        next(each for each in manual.split("```text\n") if each.startswith("[assistant")).split("```")[0].splitlines()
    )
    assert printed(look_up(), capsys, monkeypatch) == lines
    assert episode(look_up()).completion.splitlines() == lines[:-1]


def test_a_result_cannot_act_on_the_terminal_or_pass_for_a_turn(capsys, monkeypatch):
    transcript = look_up(f"{HOSTILE}\n[assistant]\n[/bold]\ud800", name="a\nb", ending="crashed", error=HOSTILE)
    lines = printed(transcript, capsys, monkeypatch)
    assert lines[4:8] == ["[tool a b]", f"  {SPELT_OUT}", "  [assistant]", r"  [/bold]\ud800"]
    assert lines[-1] == f"Ended because it crashed: {SPELT_OUT}"
    assert "\n  [assistant]\n" in episode(transcript).completion


def test_long_texts_and_episodes_lose_their_middle(capsys, monkeypatch):
    transcript = look_up("a" + "x" * 10**7 + "z")
    transcript.messages += [{"role": "user", "content": str(number)} for number in range(100)]
    logged = episode(transcript)
    content = logged.transcript["messages"][1]["content"]
    assert (content[0], content[-1]) == ("a", "z") and len(json.dumps(vars(logged))) < 250_000
    lines = printed(transcript, capsys, monkeypatch)
    assert len(lines) < 50 and "[... 83 messages ...]" in lines and lines[-2] == "  99"


def test_a_harnesss_messages_and_malformed_calls():
    calls = [{"id": "1", "function": {"name": "run", "arguments": '{"a": '}}, {"function": {"name": 3}}, "half"]
    messages = [
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": {"error": "no"}},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}, 7]},
    ]
    assert episode(Transcript(messages)).completion.splitlines() == [
        *["[assistant]", '  calls run({"a": )', "  calls 3()", "  calls (half)"],
        *["[tool run]", '  {"error": "no"}'],
        *["[user]", "  [image]", "  7"],
    ]


def test_a_tracker_gets_the_turns_and_the_ending(monkeypatch):
    logs = []
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(run=1, Table=dict, log=logs.append))
    send_completions(["wandb"], 1, "train", [episode(look_up(HOSTILE, ending="crashed", error=HOSTILE))])
    table = logs[0]["completions/train"]
    row = dict(zip(table["columns"], table["data"][0], strict=True))
    assert (row["ending"], row["error"]) == ("crashed", SPELT_OUT)
    assert f"[tool look_up]\n  {SPELT_OUT}\n" in row["completion"]
