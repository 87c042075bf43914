"""Behavior that all streams share."""

from collections import deque

import pytest

from umbel.generation.protocol import Sampling
from umbel.generation.stream import WithoutLogprobs, drain
from umbel.generation.vllm.stream import VllmStream


class Idle(VllmStream):
    _send = _abort = _advance = None

    def _clean_up(self, error):
        self.left_after = error


def test_hiding_logprobs_does_not_hide_the_error_that_ends_a_stream():
    clean, failed = (Idle(Sampling(max_tokens=1), lambda _: None) for _ in range(2))
    with WithoutLogprobs(clean):
        pass
    with pytest.raises(KeyError) as raised, WithoutLogprobs(failed):
        raise KeyError
    assert clean.left_after is None and failed.left_after is raised.value


def test_a_callback_that_drains_the_rest_leaves_nothing_to_finish_twice():
    ended = deque([1, 2, 3])
    assert [(first, list(drain(ended))) for first in drain(ended)] == [(1, [2, 3])]
