import torch
from hypothesis import given
from hypothesis import strategies as st

from umbel.generation.own_tokens import OwnTokens


@given(st.sampled_from([1, 3, 7]), st.integers(1, 40), st.integers(0, 39), st.sampled_from([None, 1, 20]))
def test_products_are_those_of_the_tokens_so_far(group, length, finishes_at, window):
    generator = torch.Generator().manual_seed(0)
    shapes = [(3, 2, length, 8), (3, 2, length, 6), (3, 2, group, 8)]
    keys, values, queries = (torch.randn(shape, generator=generator) for shape in shapes)
    own = OwnTokens(keys, values, rows=3, capacity=length)
    for step in range(length):
        if step == finishes_at:  # the last row takes the place of the first
            own.move(torch.tensor([0]), torch.tensor([2]))
            keys, values, queries = (each[[2, 1]] for each in (keys, values, queries))
        own.append(keys[:, :, step, None], values[:, :, step, None])

        start = max(step + 1 - window, 0) if window else 0
        scores = queries @ keys[:, :, start : step + 1].mT
        torch.testing.assert_close(own.scores(queries, start), scores)
        torch.testing.assert_close(own.mix(weights := scores.softmax(-1)), weights @ values[:, :, start : step + 1])
