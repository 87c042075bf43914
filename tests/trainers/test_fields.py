"""No field of a config is silently ignored."""

import dataclasses

import pytest
from transformers import TrainingArguments

from tests.support import effects
from tests.support.effects import outcome
from tests.support.trl_defaults import REFUSED, WITHOUT_EFFECT
from umbel import GRPOConfig, KTOConfig, MiniLLMConfig
from umbel.config.episodes import EpisodeConfig

TABLES = {"grpo": effects.GRPO, "minillm": effects.MINILLM, "kto": effects.KTO}
FIELDS = [
    pytest.param(name, effect, id=f"{kind}-{name}") for kind, table in TABLES.items() for name, effect in table.items()
]
PLAIN = {}  # fields that are tried in one setting share its run
IN_OTHER_TESTS = {"ds3_gather_for_generation", "rank_wait_timeout", "torch_compile", "num_draft_tokens"}
IN_OTHER_TESTS |= {"kv_cache_dtype", "adaptive_prompts", "difficulty_column", "mixture_column", "mixture_weights"}
IN_OTHER_TESTS |= {"worker_processes", "worker_memory_gb", "routing_replay"}
IN_OTHER_TESTS |= {"activation_offloading", "tiled_mlp", "offload_optimizer_for_sampling"}
# tests/episodes and test_asynchrony.py show what each of these does.
OF_EPISODES = {"turn_advantages", "max_staleness", *EpisodeConfig.__annotations__}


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
    elsewhere = {
        *WITHOUT_EFFECT,
        *REFUSED,
        *IN_OTHER_TESTS,
        *OF_EPISODES,
        "logging_nan_inf_filter",
        "log_multimodal",
        "inherit_optimizer_state",
        "max_image_pixels",
        "context_parallel_size",
    }
    assert names(grpo - set(dataclasses.fields(TrainingArguments))) - elsewhere == effects.GRPO.keys()
    assert names(minillm - grpo) == effects.MINILLM.keys()
    assert names(kto - grpo) - elsewhere == effects.KTO.keys()


def test_equal_runs_have_equal_outcomes(run):
    for effect in (effects.GRPO["log_unique_prompts"], effects.GRPO["vllm_group_port"], effects.KTO["max_length"]):
        assert run(effect) == run(effect)


@pytest.mark.parametrize(("name", "effect"), FIELDS)
def test_each_field_changes_the_run_and_set_later_does_the_same_or_raises(run, name, effect):
    if (key := (id(effect.given), effect.make)) not in PLAIN:
        PLAIN[key] = run(effect)
    plain, given = PLAIN[key], run(effect, options={name: effect.value})
    assert "error" not in plain, plain
    assert given != plain
    later = run(effect, change=lambda trainer: setattr(trainer.args, name, effect.value))
    assert later == given or f"`{name}`" in later.get("error", "")


@pytest.mark.parametrize("name", sorted(IN_OTHER_TESTS - {"adaptive_prompts"} | REFUSED.keys()))
def test_the_other_fields_raise_if_set_later(run, name):
    value = REFUSED.get(
        name, "absent" if name.endswith("_column") else int(name in ("worker_processes", "routing_replay"))
    )
    effect = effects.Effect(value, {"adaptive_prompts": name == "difficulty_column"})
    assert name in run(effect, change=lambda trainer: setattr(trainer.args, name, value))["error"]


def test_adaptive_prompts_set_later_does_the_same(run):
    effect = effects.Effect(True, {"max_steps": 8})
    later = run(effect, change=lambda trainer: setattr(trainer.args, "adaptive_prompts", True))
    assert run(effect) != later == run(effect, options={"adaptive_prompts": True})
