"""The statistics of `umbel eval`, against brute force and by simulation."""

import math
from itertools import combinations
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from umbel.rollouts.metrics import Tally
from umbel.scripts.eval.intervals import estimate

TRIALS, COUNT = 400, 8
# How the chance of a pass varies over problems, as the two parameters of a beta distribution.
SPREADS = {"rare": (0.1, 5), "all or nothing": (0.2, 0.2), "alike": (30, 30), "easy": (6, 0.3)}


@pytest.mark.parametrize("count", range(1, 8))
def test_pass_at_k_is_the_share_of_subsets_with_a_pass_and_unbiased(count):
    for k in range(1, count + 1):
        rates = [Tally(passed, count).pass_at(k) for passed in range(count + 1)]
        for passed, rate in enumerate(rates):
            assert rate == pytest.approx(fmean(min(each) < passed for each in combinations(range(count), k)))
        chances = [math.comb(count, passed) * 0.3**passed * 0.7 ** (count - passed) for passed in range(count + 1)]
        assert np.dot(rates, chances) == pytest.approx(1 - 0.7**k)


def test_many_completions_do_not_overflow():
    assert Tally(1, 4096).pass_at(2048) == pytest.approx(0.5)


def test_on_passes_and_failures_it_is_agresti_and_coulls_interval():
    centre = (7 + 1.96**2 / 2) / (20 + 1.96**2)
    margin = 1.96 * math.sqrt(centre * (1 - centre) / (20 + 1.96**2))
    assert estimate([1] * 7 + [0] * 13, 0.95) == pytest.approx((0.35, centre - margin, centre + margin), abs=1e-4)


@given(st.lists(st.sampled_from([0, 0.125, 0.5, 1]), min_size=1), st.sampled_from([0, -1]), st.floats(0.5, 0.999))
def test_it_holds_its_value_and_has_a_width_within_the_range(shares, least, confidence):
    value, low, high = estimate([least + share * (1 - least) for share in shares], confidence, least)
    assert least <= low <= value <= high <= 1 and low < high


@pytest.mark.parametrize("problems", [3, 20, 150])
@pytest.mark.parametrize("spread", SPREADS)
def test_the_intervals_cover_the_truth(spread, problems):
    (a, b), draw = SPREADS[spread], np.random.default_rng(0)
    chances = draw.beta(a, b, (TRIALS, problems))

    def rates(chances, k):
        return np.array([Tally(passed, COUNT).pass_at(k) for passed in range(COUNT + 1)])[draw.binomial(COUNT, chances)]

    def coverage(values, truth, least=0):
        return fmean(low <= truth <= high for _, low, high in (estimate(row, 0.95, least) for row in values.tolist()))

    all_fail = math.prod((b + tries) / (a + b + tries) for tries in range(4))
    assert coverage(rates(chances, 1), a / (a + b)) > 0.92
    assert coverage(rates(chances, 4), 1 - all_fail) > 0.92
    assert coverage(rates(chances, 1) - rates(chances * 0.7, 1), 0.3 * a / (a + b), -1) > 0.92


def test_with_many_problems_it_is_little_wider_than_the_normal_interval():
    values = np.random.default_rng(0).binomial(COUNT, 0.5, 2000) / COUNT
    _, low, high = estimate(values.tolist(), 0.95)
    assert (high - low) / 2 == pytest.approx(1.96 * values.std() / math.sqrt(2000), rel=0.02)
