"""The manual's code runs, and its links lead somewhere."""

import re
import subprocess
import sys
import warnings
from pathlib import Path
from types import ModuleType

import pytest
import torch

import umbel
from tests.support.agents import chat_model
from tests.support.chats import chat_tokenizer
from tests.support.models import flat, tiny_model, tiny_tokenizer
from tests.support.training import ROWS, assert_matches_oracle, logged, train
from tools.options_page import PAGE, options_page

ROOT = Path(__file__).parents[1]
SCRIPTS = {
    "sft": "loss",
    "dpo": "rewards/margins",
    "kto": "rewards/margins",
    "reward": "loss",
    "rloo": "entropy",
    "distillation": "loss",
    "minillm": "minillm/reverse_kl",
}


def code_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


FRAGMENTS = {("docs/distillation.md", 1), ("docs/distillation.md", 2), ("docs/images.md", 0), ("docs/scaling.md", 1)}
# Tests of their own run all the blocks of these pages: here, or in tests/tutorial, frameworks or scripts.
TESTED_PAGES = {"agents", "algorithms", "command-line", "environments", "experiments", "harnesses", "sampling"}
TESTED_PAGES |= {"tutorial", *SCRIPTS}
OTHER_EXAMPLES = [
    (page, number)
    for page in (
        f"docs/{path.name}" for path in sorted(ROOT.glob("docs/*.md")) if path.stem not in {"api", *TESTED_PAGES}
    )
    for number in range(len(code_blocks(page)))
    if (page, number) not in FRAGMENTS
]


def test_no_block_of_a_tested_page_is_overlooked():
    counts = {"agents": 3, "algorithms": 5, "distillation": 3, "dpo": 2, "harnesses": 5, "kto": 2, "tutorial": 2}
    assert {page: len(code_blocks(f"docs/{page}.md")) for page in TESTED_PAGES} == dict.fromkeys(
        TESTED_PAGES, 1
    ) | counts
    assert len(code_blocks("README.md")) == 1


def run(code):
    sys.modules["example"] = module = ModuleType("example")  # so that its classes can be pickled
    exec(code, vars(module))
    return vars(module)


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    """A folder is found before the hub."""
    monkeypatch.chdir(tmp_path)
    for seed, size in enumerate(("135M", "360M")):
        for part in (tiny_model(seed=seed), tiny_tokenizer()):
            part.save_pretrained(f"HuggingFaceTB/SmolLM2-{size}-Instruct")


def test_the_readmes_script(stand_ins):
    assert run(code_blocks("README.md")[0])["trainer"].state.global_step == 10
    assert Path("outputs/brief/model.safetensors").exists()


@pytest.mark.parametrize(("page", "metric"), SCRIPTS.items())
def test_each_trainers_script(stand_ins, page, metric):
    assert logged(run(code_blocks(f"docs/{page}.md")[0])["trainer"], metric)[0] > 0


@pytest.mark.parametrize("number", range(3))
def test_each_agents_script(number, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for part in (chat_model(max_position_embeddings=2048), chat_tokenizer()):
        part.save_pretrained("Qwen/Qwen3-0.6B")
    code = code_blocks("docs/agents.md")[number].replace("max_steps=2", "max_steps=1")
    assert logged(run(code)["trainer"], "episodes/mean_turns") == [[1, 1, 2][number]]


def test_the_engine_alone(stand_ins):
    names = run(code_blocks("docs/sampling.md")[0])
    assert len({future.result().ids for future in names["futures"]}) > 1 and len(names["second"].result().ids) <= 5


def test_the_kto_loss_alone():
    names = run(code_blocks("docs/kto.md")[1])
    assert (names["statistics"].chosen_count, names["statistics"].rejected_count) == (1, 1)
    assert names["hidden"].grad[:, 2:].all() and not names["hidden"].grad[:, :2].any()


def test_the_dpo_loss_alone():
    assert run(code_blocks("docs/dpo.md")[1])["logprobs"].grad.sign().tolist() == [[-1, 1]] * 2


def test_every_recipe_is_a_config_that_draws_no_warning():
    recipes = re.findall(r"\| `(\w+Config)` \| `(.*)` \|", (ROOT / "docs/recipes.md").read_text())
    with warnings.catch_warnings(action="error"):
        configs = [eval(f"umbel.{config}(use_cpu=True, {options})", {"umbel": umbel}) for config, options in recipes]
    assert len(configs) == 23


def test_the_list_of_options_is_current():
    assert PAGE.read_text() == options_page()


def test_the_example_algorithm():
    def best_only(groups, _):
        for group in groups:
            best = max(group, key=lambda episode: episode.rewards[0])
            best.advantage = len(best.completion) ** -0.5

    trainer = train(run(code_blocks("docs/algorithms.md")[0])["BestOfGroup"])
    assert_matches_oracle(trainer, advantages=best_only, surrogate=lambda logprobs, _, weight: -weight * logprobs)
    assert 0 < trainer.evaluate(ROWS[:2])["eval_best/likelihood"] < 1


def test_a_config_of_your_own(stand_ins):
    assert run(code_blocks("docs/algorithms.md")[1])["trainer"].state.global_step == 2


def test_a_loop_of_your_own(stand_ins):
    learner = run(code_blocks("docs/algorithms.md")[3])["learner"]
    assert learner.version == 2 and not torch.equal(flat(learner.model.parameters()), flat(tiny_model().parameters()))


@pytest.mark.parametrize(("page", "number"), OTHER_EXAMPLES)
def test_each_other_complete_example_runs(stand_ins, page, number):
    Path("outputs/baseline").mkdir(parents=True)
    trainer = run(code_blocks(page)[number]).get("trainer")
    assert trainer is None or trainer.state.global_step == max(trainer.args.max_steps, 0)


@pytest.mark.parametrize(("page", "number"), sorted(FRAGMENTS))
def test_a_fragment_is_valid_python_that_shows_it_is_incomplete(page, number):
    code = code_blocks(page)[number]
    compile(code, page, "exec")
    command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F821", "-"]
    assert subprocess.run(command, input=code, text=True, capture_output=True).returncode == 1


def test_a_trainer_of_your_own(stand_ins):
    assert logged(run(code_blocks("docs/algorithms.md")[2])["trainer"], "train_loss")[0] > 0


def test_the_loss_functions_alone():
    names = run(code_blocks("docs/algorithms.md")[4])
    assert names["loss"].item() == pytest.approx(-(6 - 2 - 5 + 3) / 16 * 0.5 / (3**-0.5 + 1e-4))
    assert not names["hidden"].grad[~names["mask"]].any()


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links(page):
    def leads_somewhere(file, anchor):
        target = page.parent / file if file else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(
        r"\]\(([^)#:]*)(?:#([^)]*))?\)", re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
    )
    assert [link for link in links if not leads_somewhere(*link)] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
