"""The manual's code runs, and its links lead somewhere."""

import re
from pathlib import Path

import pytest

from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.training import assert_matches_oracle, train

ROOT = Path(__file__).parents[1]


def code_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run(code):
    names = {}
    exec(code, names)
    return names


def test_the_readmes_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for part in (tiny_model(), tiny_tokenizer()):
        part.save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")  # a folder is found before the hub
    assert run(code_blocks("README.md")[0])["trainer"].state.global_step == 10
    assert Path("outputs/brief/model.safetensors").exists()


def test_the_example_algorithm():
    def best_only(groups, _):
        for group in groups:
            best = max(group, key=lambda episode: episode.rewards[0])
            best.advantage = len(best.completion) ** -0.5

    trainer = train(run(code_blocks("docs/algorithms.md")[0])["BestOfGroup"])
    assert_matches_oracle(trainer, advantages=best_only, surrogate=lambda logprobs, _, weight: -weight * logprobs)


def test_the_loop_without_a_trainer():
    names = run(code_blocks("docs/algorithms.md")[1])
    assert names["loss"].item() == pytest.approx(-(6 - 2 - 5 + 3) / 16 * 0.5 / (3**-0.5 + 1e-4))
    assert not names["hidden"].grad[~names["mask"]].any()


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
