"""The comparison of importance weightings measures what it says, and the config warns of what it found."""

import math
import warnings

import pytest
import torch

from benchmarks.learning.comparison.report import table
from benchmarks.learning.comparison.trainers import LeaveOneOut, against_the_others
from tests.support.cases import SCHEDULE, SPANNING, WEIGHTED
from tests.support.models import relative_error
from tests.support.oracle import Oracle
from tests.support.training import episodes, logged, make_config, patchy_reward, train, update
from umbel import losses


def one_in_four(completion_ids, **_):
    return [float(place % 4 == 0) for place in range(len(completion_ids))]


class LeaveOneOutOracle(Oracle):
    @torch.no_grad()
    def advantage(self, episode, step):
        others = [each for each in self.group_of[episode] if each.scored and each is not episode]
        if not episode.scored or not others:
            return 0.0
        weights = [min(max(math.exp((self.scores(self.model, each)[0] - each.old).sum()), 0.2), 5) for each in others]
        baseline = sum(weight * each.advantage for weight, each in zip(weights, others, strict=True)) / sum(weights)
        return (episode.advantage - baseline) * len(others) / (len(others) + 1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", [{"rewards": one_in_four}, SPANNING | {"rewards": patchy_reward}])
def test_leave_one_out_gives_the_oracles_update(options):
    trainer = train(LeaveOneOut, **SCHEDULE | WEIGHTED | options)
    ours, start = update(trainer.model, trainer.start), trainer.start
    left_out, with_itself = (
        update(kind(start, trainer.args, episodes(trainer.rollouts)).train().model, start)
        for kind in (LeaveOneOutOracle, Oracle)
    )
    assert relative_error(ours, left_out) < 1e-4 < 1e-3 < relative_error(ours, with_itself)
    if options["rewards"] is one_in_four:
        assert logged(trainer, "lone_success") == pytest.approx([1] * 3, abs=1e-4)


def test_equal_weights_leave_the_advantages_as_they_are():
    rewards = torch.tensor([[1.0, 0, 3, 0], [2, torch.nan, 0, 1], [5, *[torch.nan] * 3]])
    plain = losses.group_advantages(rewards)
    torch.testing.assert_close(against_the_others(plain, torch.ones(3, 4), ~rewards.isnan(), None).advantages, plain)


def test_differences_are_paired_by_seed():
    def runs(*finals):
        return [{"steps": [1], "accuracies": [final], "seconds": 1.0, "means": {}} for final in finals]

    assert "| +0.150 ± 0.050 | 2 of 2 |" in table({"reused": {"Plain": runs(0.1, 0.7), "Other": runs(0.2, 0.9)}})


def test_weighting_draws_a_warning_where_samples_are_trained_on_again():
    with pytest.warns(UserWarning, match="known to slow learning"):
        make_config(**WEIGHTED, num_iterations=2)
    with warnings.catch_warnings(action="error"):
        make_config(**WEIGHTED, steps_per_generation=2)
        make_config(**WEIGHTED, max_staleness=1)
