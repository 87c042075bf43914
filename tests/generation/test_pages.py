"""The scheduler and the page allocator, with a fake KV cache that stores each token's prefix instead of its keys."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from umbel.generation.engine.limits import Limits
from umbel.generation.engine.pages import BLANK, SCRAP
from umbel.generation.engine.rows import Row
from umbel.generation.engine.scheduler import Scheduler

PAGE = 4


def slots(chain, own=()):
    parts = [*chain, *((page, PAGE) for page in own)]
    return [(page.number, offset) for page, tokens in parts for offset in range(tokens)]


@settings(max_examples=150)
@given(st.integers(0, 10**6), st.integers(0, 30), st.integers(1, 6), st.integers(1, PAGE), st.integers(0, 9))
def test_every_row_ends_and_only_ever_reads_its_own_past(seed, pages, room, steps, states):
    draw, cache, ended, summed = random.Random(seed), {}, [], {BLANK: []}
    scheduler = Scheduler(Limits(PAGE, pages, 0, room, prefill=16, steps=steps, pads=False, states=states))

    def scan(ids, start, source, target):
        if states:
            assert summed[source] == ids[:start] and target > SCRAP
            summed[target] = [*ids]

    def compute(ids, places, start):
        assert [cache[place] for place in places[:start]] == [ids[: length + 1] for length in range(start)]
        cache.update({places[position]: ids[: position + 1] for position in range(start, len(ids))})

    def sample(row):
        row.extend([draw.randrange(2)], [0.0], stop_ids=())

    for turn in range(1000):
        if turn < 12:
            ids = draw.choice([[], *(row.ids for row in ended)])[: draw.randint(0, 30)]
            ids += draw.choices(range(2), k=draw.randint(1, 6))
            scheduler.waiting.extend(Row([*ids], 0, draw.randint(1, 14)) for _ in range(draw.randint(1, 3)))
        scheduler.make_room(steps)
        for prefill in scheduler.admit():
            compute(prefill.ids, slots(prefill.chain), prefill.start)
            scan(prefill.ids, prefill.start, prefill.source, prefill.target)
            for row in prefill.rows:
                sample(row)
        assert len(scheduler.running) <= room
        assert scheduler.pages.available >= 0 or len(scheduler.running) == 1
        ended += scheduler.retire(also_waiting=True)
        for row in scheduler.running * steps:
            if not row.is_done:
                compute(row.ids, slots(row.context, row.own), len(row.ids) - 1)
                scan(row.ids, len(row.ids) - 1, row.source, row.slot)
                row.source = row.slot
                sample(row)
        ended += scheduler.retire(also_waiting=False)
        if turn >= 12 and not (scheduler.running or scheduler.waiting):
            break

    assert not (scheduler.running or scheduler.waiting) and not any(row.left for row in ended)
    assert scheduler.pages.available == pages
    assert not states or scheduler.states.count <= 2 + max(states, 4)
