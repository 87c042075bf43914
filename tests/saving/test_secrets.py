"""A secret in any place where a user may pass one reaches no file, tracker or upload."""

import copy
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml
from transformers import TrainerCallback

from tests.support.agents import chat_model, talking
from tests.support.chats import chat_tokenizer
from tests.support.hub import Hub
from tests.support.training import make_config
from umbel import GRPOConfig, GRPOTrainer
from umbel.cli import main
from umbel.scripts import run_training
from umbel.trainers.checkpoints.record import code_source
from umbel.utils.secrets import mask_known, mask_secrets

PLACES = (
    *("hub_token", "load_token", "proxy", "template", "shell", "yaml_env", "database", "keyword", "positional"),
    *("environment", "mcp_flag", "mcp_env", "mcp_header", "mcp_url", "client", "partial", "only_in_an_error"),
)
SECRETS = {place: f"planted-{number:02}-Zq7" for number, place in enumerate(PLACES)}
CODE = """
import functools, itertools, os
from umbel import MCPTools

S, calls = {secrets}, itertools.count()
MCPTools("server", "--api-key", S["mcp_flag"], env={{"SERVER_PASSWORD": S["mcp_env"]}})
MCPTools(url=f"http://127.0.0.1:9/mcp?token={{S['mcp_url']}}", headers={{"X-Mine": S["mcp_header"]}})
ALL = " ".join(value for place, value in S.items() if place != "only_in_an_error")

def judge(api_key, password):
    def judged(completions, log_extra, **_):
        log_extra("response", [ALL] * len(completions))
        return [len(str(each)) % 3 for each in completions]
    return judged

class Client:
    def __init__(self):
        self.api_key = S["client"]
    def __call__(self, completions, **_):
        return [0.0] * len(completions)

def keyed(completions, access_token, **_):
    return [0.0] * len(completions)

client, bound = Client(), functools.partial(keyed, access_token=S["partial"])

class Remote:
    def __init__(self, token):
        pass
    def reset(self, seed):
        return "go", {{}}
    def step(self, reply):
        if next(calls) % 3 == 0:
            raise OSError(f"503 for url: https://sandbox.invalid/run?key={{S['only_in_an_error']}} {{ALL}}")
        return "over", 1.0, True, False, {{}}
"""


def test_a_planted_secret_is_found_nowhere(tmp_path, monkeypatch, capsys, caplog):
    pytest.importorskip("mcp")
    monkeypatch.chdir(tmp_path)
    for part in (chat_model(), chat_tokenizer("hermes")):
        part.save_pretrained("model")
    Path("own.py").write_text(CODE.format(secrets=SECRETS))
    Path("rows.jsonl").write_text('{"prompt": "hi"}\n' * 4)
    monkeypatch.setenv("SANDBOX_API_KEY", SECRETS["shell"])
    monkeypatch.setenv("JUDGE_TOKEN", "")  # so that what the YAML file sets is undone
    monkeypatch.setenv("DATABASE_URL", f"postgres://me:{SECRETS['database']}@127.0.0.1/db")
    shared = {
        "env": {"JUDGE_TOKEN": SECRETS["yaml_env"]},
        "model_init_kwargs": {
            "token": SECRETS["load_token"],
            "proxies": {"ftp": f"http://me:{SECRETS['proxy']}@127.0.0.1:9"},
        },
        "chat_template_kwargs": {"search": {"apiKey": SECRETS["template"]}},
        "dataset_name": "rows.jsonl",
        "environment": f"own.py:Remote('{SECRETS['environment']}')",
        "log_completions": True,
        "use_cpu": True,
        "bf16": False,
    }
    Path("run.yaml").write_text(yaml.safe_dump(shared | talking()))
    flags = ["--config", "run.yaml", "--reward_funcs", "own.py:client", "own.py:bound"]
    flags += [f"own.py:judge('{SECRETS['positional']}', password='{SECRETS['keyword']}')"]
    training = (
        "--model_name_or_path model --output_dir run --max_steps 1 --save_steps 1 --num_iterations 2 --logging_steps 1"
    )
    training += f" --push_to_hub --hub_private_repo --hub_strategy checkpoint --hub_token {SECRETS['hub_token']}"
    monkeypatch.setattr(sys, "orig_argv", ["umbel", "grpo", *flags, *training.split()])

    hub, sent = Hub(monkeypatch), []
    config = SimpleNamespace(update=lambda values, **_: sent.append(values))
    wandb = SimpleNamespace(run=object(), config=config, log=sent.append, Table=dict)
    monkeypatch.setitem(sys.modules, "wandb", wandb)

    class Tracked(GRPOTrainer):
        def train(self, **options):
            self.args.report_to = ["wandb"]
            self.add_callback(Tracker())
            with pytest.warns(UserWarning, match="`report_to` was changed"):
                return super().train(**options)

    class Tracker(TrainerCallback):
        def on_train_begin(self, args, *_, **__):  # what transformers' own callbacks send
            sent.extend([args.to_dict(), args.to_json_string(), args.to_sanitized_dict()])

    run_training(Tracked, GRPOConfig, [*flags, *training.split()])
    main(["report", "run", "--output", "run/report.html"])
    evaluation = "--model_name_or_path run --output run/result.json --pass_reward judged --num_generations 2"
    main(["eval", *flags, *evaluation.split()])

    written = {str(path): path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}
    written |= {f"hub/{name}": content for name, content in hub.files.items()}
    written |= {"trackers": repr(sent).encode(), "terminal": ("".join(capsys.readouterr()) + caplog.text).encode()}
    assert [
        (place, name) for place, each in SECRETS.items() for name in written if each.encode() in written[name]
    ] == []
    carriers = (
        "run/umbel_run.json",
        "run/_completions/train.jsonl",
        "hub/last-checkpoint/umbel_state.json",
        "trackers",
    )
    assert [
        name for name in (*carriers, "run/report.html", "run/result.json") if b"[secret]" not in written[name]
    ] == []
    assert any("umbel_run" in each for each in sent if isinstance(each, dict))


def test_a_copy_of_a_config_keeps_its_token_and_a_pickle_does_not(tmp_path):
    args = make_config(hub_token="planted-hub-Zq7", model_init_kwargs={"token": "planted-load-Zq7", "revision": "v1"})
    assert copy.copy(args).hub_token == copy.deepcopy(args).hub_token == "planted-hub-Zq7"
    torch.save(args, tmp_path / "args.bin")
    stored = torch.load(tmp_path / "args.bin", weights_only=False)
    assert (stored.hub_token, stored.model_init_kwargs["revision"], stored.beta) == (None, "v1", args.beta)


@pytest.mark.parametrize(
    "text",
    [
        "GET https://h.invalid/a?x=1&api_key={}&y=2 failed",
        "https://user:{}@h.invalid/",
        "headers={{'Authorization': 'Bearer {}'}}",
        '{{"password": "{}"}}',
        "server --token {} --port 1",
        "Incorrect key: sk-{0}{0}",
    ],
)
def test_what_is_shaped_like_a_secret_is_masked(text):
    assert "Zq7" not in mask_secrets(text.format("unknown-Zq7"))


def test_a_setting_is_not_taken_for_a_secret_and_a_tools_object_is_searched():
    class Tool:
        def __init__(self):
            self.end_token, self.answer_key = "</answer>", "Solution"
            self.hfToken, self.api_keys, self.search_key_2 = "camel-planted", ["listed-planted"], "Zq7-planted-8"

        def search(self):
            pass

    code_source(Tool().search)
    assert mask_known("Solution </answer>") == "Solution </answer>"
    assert "planted" not in mask_known("camel-planted listed-planted Zq7-planted-8")


def test_ordinary_text_and_options_stay(monkeypatch):
    monkeypatch.setenv("ROLE_KEY", "assistant")
    monkeypatch.setenv("SSH_KEY", "/home/me/id_rsa")
    options = {"eos_token": "<|im_end|>", "max_tokens": "5", "pass_reward": "accuracy", "role": "assistant"}
    options |= {"error": "KeyError: 'owl' in /home/me/id_rsa, unexpected token: x"}
    assert mask_secrets(options) == options
    assert mask_known(json.loads(line := '{"completion": "password=hunter2hunter2"}')) == json.loads(line)
