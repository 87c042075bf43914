"""A vision tower without gradients, on two processes under each distributed backend, compared with one process."""

import functools

import pytest

from tests.engines.towers import CASES, run
from tests.support.composites import store_composite
from tests.support.launch import run_on_two_ranks
from tests.support.models import relative_error


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return store_composite("qwen3_5", tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def alone(source, tmp_path_factory):
    return functools.cache(lambda name: run(source, 1, tmp_path_factory.mktemp(name), **CASES[name]))


@pytest.fixture(scope="module", params=["ddp", "fsdp2", "zero2", "zero3"])
def ranks(request, source, tmp_path_factory):
    return run_on_two_ranks("tests.engines.towers", tmp_path_factory.mktemp(request.param), source, request.param)


@pytest.mark.parametrize("name", CASES)
def test_two_processes_reach_the_weights_of_one(ranks, alone, name):
    assert relative_error(ranks[0][name], alone(name)) < 1e-4


def test_a_checkpoint_of_the_text_class_resumes_by_name(ranks):
    assert [relative_error(*pair) for pair in ranks[0]["resumed"]] == pytest.approx([0, 0], abs=1e-4)


def test_fsdp2s_other_ways_to_load_and_to_save_memory_reach_the_same_weights(ranks, alone):
    if "thrifty" not in ranks[0]:
        pytest.skip("they are FSDP2's")
    assert relative_error(ranks[0]["thrifty"], alone("named-reference")) < 1e-4
