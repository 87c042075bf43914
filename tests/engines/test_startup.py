"""No rank holds a whole model while a trainer is built."""

import pytest

from benchmarks.common.sides import Side
from benchmarks.overhead.startup import ENGINES, launch, store_model


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    return folder, store_model(folder, layers=40, width=512)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("case", "models"), [pytest.param("policy", 1, marks=pytest.mark.exhaustive), ("reference", 2)]
)
def test_a_rank_peaks_at_little_more_than_its_half_of_each_model(stored, engine, case, models):
    folder, size = stored
    first, second = launch(Side(), folder, engine, case)
    assert max(first["built"], second["built"]) < (models / 2 + 0.4) * size
    assert {"prefix_tree", "chunked_head", "engine"} <= set(first["paths"])
