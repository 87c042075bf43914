import asyncio
import functools
import math
import threading

import numpy as np
import pytest
import torch

from umbel.rewards.calls import CallPolicy
from umbel.rewards.runner import RewardBatch, RewardError, RewardRunner

ROWS = [10, 10, 11]


def run(*functions):
    batch = RewardBatch({"completions": ["a", "bb", "ccc"], "answer": [1, 2, 3]}, lambda _: {"step": 4}, ROWS)
    return RewardRunner(functions).run(batch, CallPolicy()).values.float()


def test_every_kind_of_function_and_result():
    async def later(completions, **_):
        return [len(completion) for completion in completions]

    class Judge:
        async def __call__(self, step, answer):
            return [step * value for value in answer]

    def scaled(answer, factor):
        return np.array(answer) * factor

    functions = [later, Judge(), functools.partial(scaled, factor=0.5), lambda: [True, None, torch.tensor(2.0)]]
    expected = torch.tensor([[1, 2, 3], [4, 8, 12], [0.5, 1, 1.5], [1, math.nan, 2]]).T
    torch.testing.assert_close(run(*functions), expected, equal_nan=True)
    assert RewardRunner([*functions, later]).names == ["later", "Judge", "scaled", "<lambda>", "later_2"]


def test_async_functions_run_together_and_beside_plain_ones():
    meeting = threading.Barrier(3, timeout=20)

    async def waits(answer):
        await asyncio.to_thread(meeting.wait)
        return answer

    def blocks(answer):
        meeting.wait()
        return answer

    assert run(blocks, waits, waits).tolist() == [[1] * 3, [2] * 3, [3] * 3]


def test_async_functions_work_where_a_loop_already_runs():
    async def reward(answer):
        return answer

    async def notebook():
        return run(reward)

    assert asyncio.run(notebook()).flatten().tolist() == [1, 2, 3]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1, 2], r"2 values for the 3 completions of rows \[10, 11\]"),
        (1.0, r"1.0 for the 3 completions"),
        (None, r"None for the 3 completions"),
        ([1, 2, "3"], r"'3' for row 11"),
        ([math.inf, 2, 3], r"inf for row 10"),
        ([1, 2, 1e39], r"1e\+39 for row 11"),
        ([1, 2, [3]], r"\[3\] for row 11"),
    ],
)
def test_a_bad_result_names_the_function_and_the_row(result, message):
    def grader():
        return result

    with pytest.raises(RewardError, match=f"'grader' returned {message}"):
        run(grader)


@pytest.mark.parametrize("is_async", [False, True])
def test_an_exception_names_the_function_and_the_row(is_async):
    def grader(answer):
        return [1 / (value - 3) for value in answer]

    async def async_grader(answer):
        return grader(answer)

    with pytest.raises(RewardError, match="grader' raised ZeroDivisionError on row 11") as caught:
        run(async_grader if is_async else grader)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_a_missing_column_is_named():
    with pytest.raises(RewardError, match="solution"):
        run(lambda completions, solution: solution)


def test_every_function_gets_a_name_of_its_own():
    def brief(): ...

    def brief_2(): ...

    assert RewardRunner([brief, brief, brief_2]).names == ["brief", "brief_2", "brief_2_2"]
