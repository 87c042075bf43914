import pytest
import torch

from tests.support.launch import run_on_two_ranks


@pytest.fixture(scope="module")
def server(launch):
    return launch().wait()


@pytest.fixture(scope="module")
def ranks(server, tmp_path_factory):
    return run_on_two_ranks(
        "tests.engines.ranks", tmp_path_factory.mktemp("ranks"), server.url, str(server.process.pid)
    )


@pytest.mark.parametrize("name", ["colocated", "tensor-parallel", "server"])
def test_both_ranks_sample_from_the_current_weights(ranks, name):
    first, second = (results[name] for results in ranks)
    assert (first["world"], second["world"]) == (2, 2)
    assert torch.equal(first["weights"], second["weights"])
    assert first["gap"] < 2e-3
    assert all(group[:2] != group[2:] for group in first["samples"])


def test_a_killed_server_stops_every_rank(ranks, server):
    assert all(f"{server.url} did not answer within 10 s" in results["failure"] for results in ranks)
