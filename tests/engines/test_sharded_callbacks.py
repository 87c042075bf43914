"""The callbacks on two processes, compared with one process."""

import pytest

from tests.support.averaging import run_with_callbacks, saved_average
from tests.support.launch import run_on_two_ranks
from tests.support.models import flat, relative_error, tiny_model


@pytest.mark.exhaustive
@pytest.mark.parametrize("engine", ["ddp", "fsdp2", "zero3"])
def test_the_average_and_the_completions_are_those_of_one_process(engine, tmp_path):
    start = flat((model := tiny_model("llama-tied")).parameters())
    expected = run_with_callbacks(tmp_path / "alone", model)
    assert run_on_two_ranks("tests.support.averaging", tmp_path, engine)[0] == expected != []
    for run in ("whole", "resumed"):
        assert relative_error(saved_average(tmp_path / run) - start, saved_average(tmp_path / "alone") - start) < 1e-4
