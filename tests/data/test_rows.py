import pytest
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st

from umbel.data.rows import RowCursor

ROWS = [{"n": number} for number in range(11)]
STREAM = Dataset.from_list(ROWS).to_iterable_dataset()


@given(st.lists(st.integers(1, 11), min_size=2, max_size=8), st.sampled_from([None, 0, 1]), st.booleans())
def test_a_cursor_restored_from_its_position_goes_on_alike(counts, seed, streamed):
    unbroken = RowCursor(ROWS, seed)
    for count in counts:
        restored = RowCursor(STREAM if streamed else ROWS, seed, unbroken.state_dict())
        rows = unbroken.take(count)
        assert restored.take(count) == rows
        assert len({index for index, _ in rows}) == count
        assert all(row == {"n": index} for index, row in rows)


def test_each_pass_has_every_row_in_another_order():
    cursor = RowCursor(ROWS, seed=0)
    first, second = ([index for index, _ in cursor.take(11)] for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(11))


def test_a_stream_that_is_too_short_or_cannot_restart_says_so():
    with pytest.raises(ValueError, match="has 11 rows, but one rollout needs 12"):
        RowCursor(STREAM, None).take(12)
    cursor = RowCursor(iter(ROWS), None)
    cursor.take(8)
    with pytest.raises(ValueError, match="could not be read again"):
        cursor.take(8)
