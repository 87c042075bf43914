"""Context parallelism on two and on four real processes."""

import pytest

from tests.support.context_ranks import AS_ONE_PROCESS, LAYOUTS, trained
from tests.support.launch import run_on_ranks
from tests.support.models import relative_error
from tests.support.training import make_config, update

GROUPS = [(world, engine, size) for world, layouts in LAYOUTS.items() for engine, size, _ in layouts]
CASES = [
    (world, engine, size, name) for world, each in LAYOUTS.items() for engine, size, names in each for name in names
]


@pytest.fixture(scope="module")
def launched(tmp_path_factory):
    return {
        world: run_on_ranks(world, "tests.support.context_ranks", tmp_path_factory.mktemp("ranks")) for world in LAYOUTS
    }


@pytest.mark.parametrize(("world", "engine", "size", "name"), CASES)
def test_the_update_is_the_oracles(launched, world, engine, size, name):
    assert [results[engine, size, name] for results in launched[world]] == [None] * world


@pytest.mark.parametrize("name", AS_ONE_PROCESS)
def test_the_update_is_that_of_one_process(launched, name):
    alone = trained(AS_ONE_PROCESS[name])
    assert relative_error(launched[2][0][name], update(alone.model, alone.start)) < 1e-4


@pytest.mark.parametrize(("world", "engine", "size"), GROUPS)
def test_a_checkpoint_resumes_with_another_size(launched, world, engine, size):
    unbroken, resumed = launched[world][0]["resumed", engine, size]
    assert relative_error(resumed, unbroken) < 1e-3


@pytest.mark.parametrize("size", [2, 4])
def test_a_rank_saves_its_share_of_the_activations(launched, size):
    alone = max(results["bytes"][1] for results in launched[4])
    assert 0.9 < max(results["bytes"][size] for results in launched[4]) * size / alone <= 1.2


def test_what_cannot_be_split_is_refused_with_the_reason(launched):
    reasons = {"qwen3.5-delta-net": "recurrent", "phi3-long-rope": "rotary", "bloom-alibi": "`prefix_tree` is off"}
    for name, reason in (reasons | {"odd": "1 attention heads"}).items():
        assert reason in launched[2][1]["refusals"][name]
    with pytest.raises(ValueError, match="must divide the number of processes, which is 1"):
        make_config(context_parallel_size=2)
