import pytest
import torch

from tests.engines.servers import Remote
from tests.engines.stale import BOUND, KILLED_AFTER, STEPS
from tests.engines.talks import assert_trained_as_oracle
from tests.support.launch import run_on_two_ranks


@pytest.fixture(scope="module")
def server(launch):
    return launch().wait()


@pytest.fixture(scope="module")
def ranks(servers, server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with Remote(server.url, folder).obeyed_by(server):
        return run_on_two_ranks("tests.engines.ranks", folder, server.url, servers["untied"].url)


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


class TestStaleness:
    @pytest.fixture
    def runs(self, ranks):
        return [results["stale"] for results in ranks]

    def test_a_killed_server_soon_stops_every_rank_with_a_checkpoint(self, runs, server):
        for run in runs:
            assert server.url in run["error"]
            assert run["seconds"] < 45
            assert run["checkpoints"] == [f"checkpoint-{KILLED_AFTER}"]

    def test_the_resumed_run_ends_and_each_row_is_trained_once(self, runs):
        rows = [[sample["row"] for sample in step] for step in runs[0]["steps"]]
        assert rows == [[2 * step] * 4 + [2 * step + 1] * 4 for step in range(STEPS)]
        assert torch.equal(runs[0]["weights"], runs[1]["weights"])

    def test_staleness_reaches_the_bound_and_never_passes_it(self, runs):
        steps = enumerate(runs[0]["steps"])
        ages = {step - version for step, samples in steps for sample in samples for version in sample["versions"]}
        assert ages == set(range(BOUND + 1))
        assert max(runs[0]["logged staleness"]) == BOUND

    def test_each_token_has_the_log_probability_of_its_own_version(self, runs):
        samples = [sample for step in runs[0]["steps"] for sample in step]
        assert max(sample["gap"] for sample in samples) < 2e-3
        mixed = [sample for sample in samples if len(set(sample["versions"])) > 1]
        assert max(sample["gap to oldest"] for sample in mixed) > 2e-2
