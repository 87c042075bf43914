import re
from importlib.metadata import version
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from tests.support.models import tiny_model, tiny_tokenizer
from tests.support.vision import vision_model, vision_processor
from umbel.report.card import model_card


def make_card(**changes):
    defaults = {
        "name": "brief",
        "base_model": "org/base-0.5B",
        "method": "GRPO",
        "dataset": "org/sums",
        "tags": ["maths", "umbel"],
        "is_adapter": False,
        "settings": {"beta": 0.04, "loss_type": "dapo"},
        "metrics": {"reward": 0.123456},
        "versions": {"transformers": version("transformers")},
    }
    return model_card(**defaults | changes)


@pytest.mark.parametrize(
    ("method", "arxiv"), [("GRPO", "2402.03300"), ("MiniLLM", "2306.08543"), ("KTO", "2402.01306")]
)
def test_what_a_card_says(method, arxiv):
    card = ModelCard(make_card(method=method))
    assert (card.data.base_model, card.data.datasets) == ("org/base-0.5B", ["org/sums"])
    assert card.data.tags == ["generated_from_trainer", "umbel", method.lower(), "maths"]
    expected = [f"arxiv.org/abs/{arxiv}", "| `beta` | `0.04` |", "| `reward` | `0.1235` |", version("transformers")]
    assert [text for text in expected if text not in card.text] == []


def test_what_is_unknown_is_left_out():
    card = make_card(base_model=None, dataset=None, settings={}, metrics={})
    assert [text for text in ("None", "null", "base_model", "Settings", "metrics") if text in card] == []


@pytest.mark.parametrize("path", ["/secret/base", "~/secret/base", "../secret/base/", r"C:\secret\base", "secret/base"])
def test_no_folder_leaks(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("secret/base").mkdir(parents=True)
    settings = {"teacher": path, "rewards": [path], "options": {"cache": Path("secret/gone")}}
    card = make_card(name=path, base_model=path, dataset="secret/rows.csv", settings=settings)
    assert "secret" not in card
    assert "version of `base`, trained with Umbel on `rows.csv`" in card
    assert (ModelCard(card).data.base_model, ModelCard(card).data.datasets) == (None, None)


def test_odd_names_break_neither_the_yaml_nor_the_tables():
    odd = "a|`b`\n---\n<i>: \x1b"
    card = ModelCard(make_card(name=odd, tags=[odd], settings={odd: 1}))
    assert card.data.model_name == card.data.tags[-1] == odd
    assert r"| `a\|'b' --- <i>: \u001b` | `1` |" in card.text


@pytest.mark.parametrize("is_adapter", [False, True])
def test_its_code_loads_the_model(is_adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny_model()
    if is_adapter:
        from peft import LoraConfig, get_peft_model

        model.save_pretrained("base")
        model = get_peft_model(type(model).from_pretrained("base"), LoraConfig(task_type="CAUSAL_LM"))
    for part in (model, tiny_tokenizer()):
        part.save_pretrained("brief")
    names = {}
    exec(re.search(r"```python\n(.*?)```", make_card(is_adapter=is_adapter), re.DOTALL)[1], names)
    assert type(names["model"]) is type(model)


@pytest.mark.parametrize("is_adapter", [False, True])
def test_its_code_loads_a_model_that_reads_images(is_adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = base = vision_model()
    if is_adapter:
        from peft import LoraConfig, get_peft_model

        base.save_pretrained("base")
        model = get_peft_model(type(base).from_pretrained("base"), LoraConfig(target_modules=["q_proj"]))
    for part in (model, vision_processor()):
        part.save_pretrained("brief")
    card, names = make_card(is_adapter=is_adapter, reads_images=True, has_processor=True), {}
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    assert (type(names["model"]), type(names["processor"])) == (type(base), type(vision_processor()))
    assert any("lora" in name for name in names["model"].state_dict()) == is_adapter
    assert ModelCard(card).data.pipeline_tag == "image-text-to-text"
