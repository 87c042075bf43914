"""The agent benchmark runs outside CI. These check the parts that make it fair."""

import asyncio

import numpy as np

from benchmarks.speed.agent_workload import Store
from benchmarks.speed.prefills import needed_tokens


def test_both_kinds_of_tool_take_the_same_times_and_give_the_same_results():
    plain, awaited = Store(0.01), Store(0.01)
    plain.is_warming_up = awaited.is_warming_up = False
    for shelf in ("007", "123", "999"):
        assert plain.tool("plain")(shelf) == asyncio.run(awaited.tool("async")(shelf))
    assert plain.seconds == awaited.seconds and len(set(plain.seconds)) == 3


def test_a_token_is_needed_once_and_not_at_all_if_decoding_has_read_it():
    turns = [([1, 2, 3], [4, 5]), ([1, 2, 3], [6, 5]), ([1, 2, 7], [4, 5]), ([1, 2, 3, 4, 5, 8, 9], [4, 5])]
    assert needed_tokens([tuple(map(np.array, turn)) for turn in turns]) == 3 + 0 + 1 + 3
