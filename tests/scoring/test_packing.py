import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import random_pairs
from umbel import Sequence
from umbel.scoring import Packer
from umbel.scoring.packing import Size

LENGTHS = st.lists(st.integers(1, 30), min_size=1, max_size=6)


def packed(packer, sequences, budget, ranks=1):
    """Return each rank's packs, as indices into `sequences`."""
    return [
        [[share[index] for index in pack] for pack in packer.cut([[sequences[n]] for n in share], budget)]
        for share in packer.share([[Size.of(each)] for each in sequences], ranks)
    ]


@given(
    LENGTHS, st.lists(st.integers(0, 30), min_size=1, max_size=6), st.integers(1, 200), st.integers(1, 4), st.booleans()
)
def test_every_pair_is_packed_once_in_order_within_the_budget(prompts, completions, budget, ranks, shares_prompts):
    pairs, packer = random_pairs(0, prompts, completions), Packer(shares_prompts, solo_length=50)
    shares = packed(packer, pairs, budget, ranks)
    passes = [numbers for share in shares for numbers in share]

    assert len(shares) == ranks
    assert [number for numbers in passes for number in numbers] == list(range(len(pairs)))
    for chosen in ([pairs[number] for number in numbers] for numbers in passes if len(numbers) > 1):
        longest = max(pair.length for pair in chosen)
        shared = sum(map(len, {tuple(pair.prompt) for pair in chosen})) + sum(len(pair.completion) for pair in chosen)
        assert longest <= 50
        assert (shared if shares_prompts else longest * len(chosen)) <= budget


def test_a_group_that_fits_a_pass_is_not_split():
    pairs = random_pairs(0, [10, 10, 10], [5, 5, 5])
    assert packed(Packer(shares_prompts=True), pairs, budget=45) == [[[0, 1, 2], [3, 4, 5], [6, 7, 8]]]


def test_ranks_get_equal_tokens_rather_than_equal_samples():
    pairs = random_pairs(0, [1], [40, 10, 10, 10, 10])
    assert packed(Packer(shares_prompts=True), pairs, budget=100, ranks=2) == [[[0]], [[1, 2, 3, 4]]]


def test_the_work_of_packing_is_linear_in_the_number_of_rows(monkeypatch):
    compared = []
    monkeypatch.setattr("umbel.scoring.packing.shared_length", lambda *pair: compared.append(pair) or 2)
    rows = [[Sequence([5, 6, number], [7])] for number in range(300)]
    assert list(map(len, Packer(True).cut(rows, 2 + 2 * 200))) == [200, 100] and len(compared) <= 2 * 300


def test_a_long_completion_does_not_share_a_pack_with_thousands_of_short_ones():
    rows = [[Sequence([1], range(2**15))], *([Sequence([2, number], [7])] for number in range(1000))]
    assert list(map(len, Packer(True).cut(rows, 10**6))) == [512, 489]


@pytest.mark.parametrize(
    ("solo_length", "message"), [(1, "one sequence at a time.*KTO"), (8, "over 8 tokens.*shorter")]
)
def test_a_unit_whose_sequences_cannot_share_a_pass_is_refused(solo_length, message):
    with pytest.raises(NotImplementedError, match=message):
        Packer(shares_prompts=False, solo_length=solo_length).cut([random_pairs(0, [5], [2, 4])], budget=100)
