"""No field of a config is silently ignored."""

import dataclasses

import pytest
from transformers import TrainingArguments

from tests.support import effects
from tests.support.effects import outcome
from tests.support.trl_defaults import REFUSED, WITHOUT_EFFECT
from umbel import GRPOConfig, KTOConfig, MiniLLMConfig

TABLES = {"grpo": effects.GRPO, "minillm": effects.MINILLM, "kto": effects.KTO}
FIELDS = [
    pytest.param(name, effect, id=f"{kind}-{name}") for kind, table in TABLES.items() for name, effect in table.items()
]
UNDER_SHARDING = {"ds3_gather_for_generation"}  # in tests/engines


@pytest.fixture
def run(tmp_path_factory, monkeypatch):
    def in_a_new_folder(effect, **arguments):
        monkeypatch.chdir(folder := tmp_path_factory.mktemp("field"))
        return outcome(effect, folder, **arguments)

    return in_a_new_folder


def names(fields):
    return {field.name for field in fields}


def test_the_tables_hold_every_field():
    grpo, minillm, kto = (set(dataclasses.fields(each)) for each in (GRPOConfig, MiniLLMConfig, KTOConfig))
    elsewhere = {*WITHOUT_EFFECT, *REFUSED, *UNDER_SHARDING}
    assert names(grpo - set(dataclasses.fields(TrainingArguments))) - elsewhere == effects.GRPO.keys()
    assert names(minillm - grpo) == effects.MINILLM.keys()
    assert names(kto - grpo) - elsewhere == effects.KTO.keys()


def test_equal_runs_have_equal_outcomes(run):
    for effect in (effects.GRPO["log_unique_prompts"], effects.GRPO["vllm_group_port"], effects.KTO["max_length"]):
        assert run(effect) == run(effect)


@pytest.mark.parametrize(("name", "effect"), FIELDS)
def test_each_field_changes_the_run(run, name, effect):
    plain = run(effect)
    assert "error" not in plain, plain
    assert run(effect, options={name: effect.value}) != plain
