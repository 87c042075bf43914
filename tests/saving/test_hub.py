"""No row and no local path goes to a public repository."""

import json

import pytest
from peft import LoraConfig

from tests.support.hub import Hub
from tests.support.training import ROWS, make_trainer, train
from umbel.report import write_report

SYSTEM = {"role": "system", "content": "be zealous"}
PRIVATE = [row | {"prompt": [SYSTEM, {"role": "user", "content": row["prompt"]}], "answer": "PRIVATE"} for row in ROWS]


@pytest.fixture
def pushing(base, tmp_path):
    options = {"push_to_hub": True, "save_strategy": "steps", "save_steps": 1, "num_iterations": 2}
    return options | {"model": base, "rows": PRIVATE, "output_dir": tmp_path / "run", "log_completions": True}


@pytest.mark.parametrize("adapter", [None, LoraConfig(r=2)])
def test_a_public_repository_gets_the_model_and_no_row_or_path(pushing, tmp_path, monkeypatch, adapter):
    hub, run = Hub(monkeypatch), tmp_path / "run"
    trainer = train(extra={"peft_config": adapter}, **pushing)
    weights = "adapter_model.safetensors" if adapter else "model.safetensors"
    assert hub.files[weights] == (run / "checkpoint-1" / weights).read_bytes()

    (run / "rows.jsonl").write_text(json.dumps(PRIVATE))
    write_report([run], run / "report.html")
    trainer.save_model()
    assert {weights, "README.md", "umbel_run.json", "tokenizer.json", "metrics.jsonl"} <= hub.files.keys()
    assert hub.holding("PRIVATE") == hub.holding("zealous") == hub.holding(tmp_path) == hub.holding(__file__[:8]) == []
    assert json.loads(hub.files["umbel_run.json"])["model"]["name"] == "base"
    assert not list(run.glob("_upload*"))


def test_checkpoints_go_only_to_a_private_repository(pushing, monkeypatch):
    pushing |= {"hub_strategy": "checkpoint"}
    with pytest.raises(ValueError, match="Set `hub_private_repo=True`"):
        make_trainer(**pushing)
    hub = Hub(monkeypatch, is_private=False)
    with pytest.raises(ValueError, match="me/run is public"):
        make_trainer(hub_private_repo=True, **pushing)
    hub.is_private = True
    train(hub_private_repo=True, **pushing)
    assert hub.holding("PRIVATE") == ["last-checkpoint/umbel_state.json"]


def test_a_private_repository_gets_the_users_own_files_too(tmp_path, monkeypatch):
    hub, trainer = Hub(monkeypatch), train(output_dir=tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    trainer.push_to_hub(private=True, tags=["sums"])
    assert hub.files["notes.txt"] == b"mine" and b"- sums" in hub.files["README.md"]
    assert not (tmp_path / "_earlier").exists()


def test_trackio_is_kept_from_publishing_completions(pushing, monkeypatch):
    Hub(monkeypatch)
    assert train(**pushing).args.trackio_static_space_id is False
