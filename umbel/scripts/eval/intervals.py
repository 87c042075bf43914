"""A confidence interval for a mean over problems."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def estimate(values: Sequence[float], confidence: float, least: float = 0.0) -> Estimate:
    """Return the mean of independent `values` between `least` and 1, with a confidence interval.

    The interval is the normal one after adding z²/2 pseudo-observations at each end of that range. For binary values,
    this is the Agresti-Coull interval. Its width stays above zero even if there are few problems, or if all have the
    same result.
    """
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    weighted = [*((value, 1.0) for value in values), (least, z**2 / 2), (1.0, z**2 / 2)]
    count = len(values) + z**2
    center = sum(weight * value for value, weight in weighted) / count
    margin = z * math.sqrt(sum(weight * (value - center) ** 2 for value, weight in weighted)) / count
    return Estimate(fmean(values), max(center - margin, least), min(center + margin, 1.0))
