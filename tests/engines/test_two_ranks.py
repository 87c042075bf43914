import pytest
import torch

from tests.engines.talks import assert_trained_as_oracle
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


@pytest.mark.parametrize("name", ["colocated", "tensor-parallel", "server"])
def test_episodes_of_unequal_turns_train_as_the_oracle(ranks, name):
    assert_trained_as_oracle(ranks[0]["episodes"][name])


def test_ranks_that_share_an_engine_take_unequal_turns_in_a_stream(ranks):
    streams = [results["streams"] for results in ranks]
    assert [each["unequal turns"] for each in streams] == [2 + 6, 2 + 4 * 6]
    assert [each["one generates"] for each in streams] == [[], [5]]
    assert not any(each["is busy"] for each in streams)


@pytest.mark.parametrize("moment", ["while the other samples", "while the other closes"])
def test_an_error_in_one_ranks_stream_stops_both(ranks, moment):
    endings = [results["streams"][moment] for results in ranks]
    assert endings == ["no such tool", "Rank 0 failed with ValueError: no such tool"]


def test_a_killed_server_stops_every_rank(ranks, server):
    assert all(f"{server.url} did not answer within 10 s" in results["failure"] for results in ranks)
