import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from umbel.tree import PrefixTree

SEQUENCES = st.lists(st.lists(st.sampled_from([0, 1, 256, 2**40]), min_size=1, max_size=7), min_size=1, max_size=8)


@settings(max_examples=200)
@given(SEQUENCES)
def test_each_start_stands_once_and_is_seen_by_its_continuations_alone(sequences):
    tree, start_at = PrefixTree(sequences), {}
    for sequence, places in zip(sequences, tree.places, strict=True):
        assert tree.ids[places].tolist() == sequence
        assert tree.positions[places].tolist() == list(range(len(sequence)))
        start_at |= {place: tuple(sequence[: length + 1]) for length, place in enumerate(places.tolist())}

    assert sorted(start_at) == list(range(len(tree))) and len(set(start_at.values())) == len(tree)
    for key, start in start_at.items():
        continuations = sorted(place for place, other in start_at.items() if other[: len(start)] == start)
        assert continuations == list(range(key, tree.ends[key]))


@given(SEQUENCES)
def test_a_nodes_ancestors_spell_its_sequence(sequences):
    tree = PrefixTree(sequences)

    def path(number):
        return [] if number == -1 else [*path(tree.nodes[number].parent), *tree.nodes[number].span]

    assert [place for node in tree.nodes for place in node.span] == list(range(len(tree)))
    for run in tree.runs:
        last = next(number for number, node in enumerate(tree.nodes) if node.span.stop == run.span.stop)
        assert path(last) == run.places.tolist()


def test_chained_turns_cost_their_last():
    turns = np.arange(400)
    assert len(PrefixTree([turns[:100], turns[:200], turns])) == 400
