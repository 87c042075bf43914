"""Context parallelism on two and on four real processes."""

import pytest
import torch

from tests.support.context_ranks import AS_ONE_PROCESS, LAYOUTS, trained
from tests.support.launch import run_on_ranks
from tests.support.models import relative_error
from tests.support.training import make_config, update
from umbel.kernels.attention import AttentionOptions
from umbel.kernels.compiler import Compiler, graphs_compiled
from umbel.modeling.ulysses import attend_across
from umbel.utils import context_group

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


def test_the_exchanges_compile_into_one_graph_for_all_lengths(monkeypatch):
    def attention(query, key, value, _options):
        return (query * key * value).transpose(1, 2)

    monkeypatch.setattr(context_group, "_all_to_all", lambda rows, *_: rows.contiguous().clone())
    attend, before = Compiler("eager")(attend_across), graphs_compiled()
    for tokens in (10, 33):
        query, key, value = (torch.randn(1, heads, tokens, 8) for heads in (4, 1, 1))
        given = context_group.ContextGroup(0, 2), attention, query, key, value, AttentionOptions(1.0)
        torch.testing.assert_close(attend(*given), attend_across(*given))
    assert graphs_compiled() - before == 1


def test_no_rank_compiles_unless_all_do(launched):
    first, second = (results["faults"]["compiling"] for results in launched[2])
    assert "only some ranks" in first and second == "of a fault"


def test_a_group_waits_for_ddp_timeout(launched):
    assert launched[2][0]["faults"]["timeouts"] == [777, 777]


def test_every_rank_names_a_usable_budget_when_it_runs_out_of_memory(launched):
    for results, tokens in zip(launched[2], (15, 20), strict=True):
        assert f"`max_tokens_per_microbatch={tokens}`" in results["faults"]["notes"][0]


def test_what_cannot_be_split_is_refused_with_the_reason(launched):
    reasons = {"qwen3.5-delta-net": "recurrent", "phi3-long-rope": "rotary", "bloom-alibi": "`prefix_tree` is off"}
    for name, reason in (reasons | {"odd": "1 attention heads"}).items():
        assert reason in launched[2][1]["refusals"][name]
    with pytest.raises(ValueError, match="must divide the number of processes, which is 1"):
        make_config(context_parallel_size=2)
