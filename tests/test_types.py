import copy
import dataclasses
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from umbel.types import Completion, Prompt, Sample, Sequence

IDS = st.lists(st.integers(0, 50), min_size=1, max_size=5)


@pytest.mark.parametrize("kind", [list, tuple, np.array, torch.tensor, iter])
def test_ids_read_as_tuples_however_they_were_given(kind):
    sample = Sample(Prompt(kind([1, 2])), Completion(kind([3, 4]), logprobs=kind([-0.5, -2.0])), kind([1, 0]))
    for each in (sample, copy.deepcopy(sample), pickle.loads(pickle.dumps(sample)), dataclasses.replace(sample)):
        assert (each.prompt.ids, each.completion.ids, each.loss_mask) == ((1, 2), (3, 4), (True, False))
        assert each.completion == Completion((3, 4), True, (-0.5, -2.0))
        assert {type(token) for token in each.prompt.ids + each.completion.ids} == {int}


def test_values_come_back_exactly_and_take_four_bytes_where_they_can():
    small, wide = Completion([7], logprobs=[-0.5]), Completion([2**40], logprobs=[-0.1])
    assert (small.id_array.nbytes, small.logprob_array.nbytes) == (4, 4)
    assert (wide.ids, wide.logprobs) == ((2**40,), (-0.1,))
    assert np.isnan(Completion([7], logprobs=[None]).logprobs[0])


def test_a_callers_array_may_be_used_again():
    buffer = np.array([1, 2], dtype=np.int32)
    completion = Completion(buffer)
    buffer[:] = 0
    assert completion.ids == (1, 2)


def test_the_members_of_a_group_share_their_prompts_array():
    prompt = Prompt([1, 2, 3])
    assert dataclasses.replace(prompt, seed=1).id_array is prompt.id_array


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(IDS, IDS, st.integers(0, 3)), min_size=1, max_size=4))
def test_an_episode_gives_its_sequences_back(parts):
    def columns(sequences):
        return [[value is None or list(value) for value in vars(each).values()] for each in sequences]

    sequences = [
        Sequence(prompt, ids, [token % 2 for token in ids], [-token for token in ids], [version] * len(ids))
        for prompt, ids, version in parts
    ]
    sample = Sample.from_sequences(Prompt([9], index=4), sequences)
    assert columns(sample.sequences) == columns(sequences)
    assert list(sample.completion.ids) == [token for _, ids, _ in parts for token in ids]
    assert (sample.policy_version, sample.prompt.index) == (min(version for *_, version in parts), 4)
    assert columns(sample.first_tokens(len(parts[0][1])).sequences) == columns(sequences[:1])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Sequence([1], [2, 3], [True]), "2 completion tokens but 1 entries in its `loss_mask`"),
        (lambda: Completion([[1, 2]]), r"shape \(1, 2\)"),
        (lambda: Sample.from_sequences(Prompt([1]), []), "no sequence"),
        (lambda: Sample.from_sequences(Prompt([1]), [Sequence([1], [2]), Sequence([1], [2], versions=[1])]), "to all"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
