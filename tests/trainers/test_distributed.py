"""Two real DDP processes, in one launch, against one process. That one is held to the oracle elsewhere."""

import pytest
import torch

from tests.support.launch import run_on_two_ranks
from tests.support.models import relative_error
from tests.support.ranks import BACKENDS, own_loop_update, runs, summary
from tests.support.training import make_trainer, train

pytestmark = pytest.mark.xdist_group("two-ranks")
# While the policy is its reference, rounding alone decides which side of a pair has the higher reward.
UNREPEATABLE = ("time", "second", "flos", "rewards/accuracies")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ranks")


@pytest.fixture(scope="module")
def ranks(folder):
    return run_on_two_ranks("tests.support.ranks", folder)


@pytest.mark.parametrize("name", runs(processes=1))
def test_two_processes_equal_one(ranks, name):
    first, second = (results[name] for results in ranks)
    alone = summary(runs(processes=1)[name]())

    assert (first["world"], second["world"], alone["world"]) == (2, 2, 1)
    assert torch.equal(first["update"], second["update"])
    assert relative_error(first["update"], alone["update"]) < 1e-4
    for ours, expected in zip(first["logs"], alone["logs"], strict=True):
        expected = {key: value for key, value in expected.items() if not any(x in key for x in UNREPEATABLE)}
        assert {key: ours[key] for key in expected} == pytest.approx(expected, rel=2e-3, abs=1e-4)


@pytest.mark.parametrize("case", ["recovered", "in the loss"])
def test_a_rank_that_runs_out_of_memory_halves_its_packs_while_the_other_waits(ranks, case):
    first, second = (results["out of memory"][case] for results in ranks)
    alone = summary(train(per_device_train_batch_size=12, max_steps=2, beta=0.1))
    assert first["ceiling"] is None and second["ceiling"] > 0 and torch.equal(first["update"], second["update"])
    assert relative_error(first["update"], alone["update"]) < 1e-4


def test_if_no_pack_fits_one_rank_then_both_save_and_stop(ranks, folder):
    assert all("Step 1 is saved" in results["out of memory"]["stopped"] for results in ranks)
    resumed = make_trainer(per_device_train_batch_size=12, max_steps=2, beta=0.1)
    resumed.model.register_buffer("broadcast_by_ddp", torch.zeros(3))
    resumed.train(folder / "stopped" / "checkpoint-1")
    assert relative_error(summary(resumed)["update"], ranks[0]["out of memory"]["recovered"]["update"]) < 1e-4


def test_a_loop_without_a_trainer_makes_the_update_of_one_process(ranks):
    first, second = (results["own loop"] for results in ranks)
    assert torch.equal(first, second) and relative_error(first, own_loop_update(12)) < 1e-3


def test_one_rank_alone_holds_each_sample(ranks):
    assert [first + second for first, second in zip(*(each["held"] for each in ranks), strict=True)] == [16, 16]
    assert all(3 <= count <= 13 for count in ranks[0]["held"])


def test_waiting_for_a_rank_has_a_limit_of_its_own(ranks):
    assert "Timed out" in ranks[0]["impatient"]


def test_a_metric_of_one_rank_reaches_the_log(ranks):
    assert ranks[0]["unruly"]["logs"][0]["only/1"] == 7


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_seeds_and_two_ranks_give_four_repeatable_streams(ranks, backend):
    streams = ranks[0]["streams"]
    assert len({*streams[backend, 1, 0], *streams[backend, 2, 0]}) == 4
    assert all(streams[backend, seed, 0] == streams[backend, seed, 1] for seed in (1, 2))


def test_an_error_in_one_ranks_reward_stops_both(ranks):
    assert all("'fragile' raised ZeroDivisionError on row 3" in results["failure"] for results in ranks)
    assert [results["nested"] for results in ranks] == [[0, 1]] * 2


def test_a_checkpoint_of_two_processes_resumes_on_two_and_on_one(ranks, folder):
    unbroken, resumed = ranks[0]["resumed"]
    assert torch.equal(resumed, unbroken)

    alone = make_trainer(num_iterations=2, max_steps=3, per_device_train_batch_size=12)
    alone.train(folder / "run" / "checkpoint-1")
    assert relative_error(summary(alone)["update"], unbroken) < 1e-4


def test_machines_without_shared_storage_resume_from_either_ones_checkpoint_but_not_from_two_runs(ranks):
    for found in (results["machines"] for results in ranks):
        (unbroken, rollouts), (resumed, later_rollouts) = found["unbroken"], found["replaced"]
        assert torch.equal(resumed, unbroken) and (rollouts, later_rollouts) == (2, 1)
        assert "The machines hold checkpoints of different runs" in found["mixed"]
