"""A naive float64 attention, and functions that measure each kernel's error against it."""

import random
from dataclasses import replace
from itertools import groupby

import torch

from tests.support.models import flat, relative_error
from umbel.kernels.kv_pool import Int8, Pool
from umbel.kernels.paged_plain import Segments
from umbel.tree import PrefixTree


def naive_scores(query, key, options, ids=None):
    """Return the attention scores, with -inf for masked keys. In `ids`, a run of one negative id is an image."""
    key = key.double().repeat_interleave(len(query) // len(key), 0)
    positions = torch.arange(key.size(1), device=key.device)
    distance = positions[-query.size(1) :, None] - positions
    scores = query.double() @ key.mT * options.scale
    scores = scores if options.softcap is None else (scores / options.softcap).tanh() * options.softcap
    visible = distance >= 0
    if options.two_way and ids is not None:
        runs = [n if token < 0 else -1 for n, (token, run) in enumerate(groupby(ids)) for _ in run]
        images = torch.tensor(runs, device=key.device)
        visible |= (images[-query.size(1) :, None] == images) & (images >= 0)
    visible &= distance < (options.window or 2**30)
    if options.chunk:
        visible &= positions[-query.size(1) :, None] // options.chunk == positions // options.chunk
    return scores.masked_fill(~visible, -torch.inf)


def naive_attention(query, key, value, options, ids=None):
    """Attend from the last queries of one sequence. The arguments and the result are `[heads, tokens, width]`."""
    scores, value = naive_scores(query, key, options, ids), value.double().repeat_interleave(len(query) // len(key), 0)
    sinks = torch.full((len(query),), -torch.inf) if options.sinks is None else options.sinks
    sinks = sinks.to(scores)[:, None, None].expand(-1, query.size(1), 1)
    return torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1] @ value


def with_sinks(options, heads, device="cpu"):
    """Add fp32 attention sinks that are large enough to matter next to a few hundred keys."""
    sinks = torch.randn(heads, generator=torch.Generator().manual_seed(1)) * 2 + 3
    return replace(options, sinks=sinks.to(device).requires_grad_())


def branching_sequences(seed, count, longest):
    """Return sequences that each extend a random prefix of an earlier one, so that they branch at every depth."""
    draw, sequences = random.Random(seed), [[0]]
    for _ in range(count):
        start = (earlier := draw.choice(sequences))[: draw.randint(0, len(earlier))]
        sequences.append(start + draw.choices(range(50), k=draw.randint(1, longest)))
    return sequences


def illustrated_sequences(seed, count, longest):
    """Return branching sequences with images of up to `longest` tokens. None branches off or ends inside an image."""
    draw = random.Random(seed)
    sequences = [[[-1] * draw.randint(1, longest)]]
    for number in range(count):
        start = (earlier := draw.choice(sequences))[: draw.randint(0, len(earlier))]
        ids = [draw.choice([-2 - 3 * number - part, draw.randrange(3)]) for part in range(draw.randint(1, 3))]
        sequences.append(start + [[token] * draw.randint(1, longest) for token in ids])
    return [[token for part in parts for token in part] for parts in sequences]


def tree_errors(kernel, sequences, options, heads=(4, 2), widths=(16, 16), dtype=torch.float32, device="cpu"):
    """Return the errors of the output, and of the gradients of the queries, keys, values and any sinks."""
    tree, generator = PrefixTree(sequences), torch.Generator().manual_seed(0)
    sizes = zip([*heads, heads[1], heads[0]], [widths[0], widths[0], widths[1], widths[1]], strict=True)
    *states, mix = (torch.randn(1, len(tree), *size, generator=generator).to(device, dtype) for size in sizes)
    states = [each.transpose(1, 2).requires_grad_() for each in states]

    naive = torch.zeros_like(mix, dtype=torch.float64)
    for ids, places in zip(sequences, (torch.tensor(each, device=device) for each in tree.places), strict=True):
        alone = naive_attention(*(each[0, :, places] for each in states), options, ids)
        naive = naive.index_copy(1, places, alone.transpose(0, 1)[None])

    def results(output):
        return output, *torch.autograd.grad(
            (output * mix).sum(), states + [options.sinks] * (options.sinks is not None)
        )

    ours = results(kernel(tree, torch.device(device))(*states, options))
    return [relative_error(flat([a]), flat([b])) for a, b in zip(ours, results(naive), strict=True)]


def dequantized(pool):
    key_scales, value_scales, center, spread = pool.int8
    return pool.keys * key_scales[..., None] * spread[:, None] + center[:, None], pool.values * value_scales[..., None]


def paged_error(
    kernel, groups, options, heads=(4, 2), widths=(16, 16), dtype=torch.float32, device="cpu", page=64, int8=False
):
    """Return the error of a decoding step over two levels.

    Args:
        groups: For each group, the number of tokens in each page of its shared prefix, and the number of tokens that
            each of its rows has sampled. None marks an idle row.
        int8: Whether the cache is in int8. The oracle then reads the values that its integers stand for.
    """
    generator, longest = torch.Generator().manual_seed(0), max(n or 0 for _, rows in groups for n in rows)
    rows = [(number, drawn) for number, (_, members) in enumerate(groups) for drawn in members]
    entries, own_entries = max(len(fills) for fills, _ in groups) + 1, longest // page + 1
    numbers = torch.randperm(len(groups) * entries + len(rows) * own_entries, generator=generator)
    shared_pages, own_pages = numbers.split([len(groups) * entries, len(rows) * own_entries])
    shared_pages, own_pages = shared_pages.view(-1, entries), own_pages.view(-1, own_entries)

    def random_states(*size):
        return torch.randn(size, generator=generator).to(device, dtype)

    pool = Pool(*(random_states(len(numbers), heads[1], page, width) for width in widths))
    sizes = (heads[0], widths[0]), (heads[1], widths[0]), (heads[1], widths[1])
    query, key, value = (random_states(1, len(rows), *size).transpose(1, 2) for size in sizes)
    if int8:
        spread = 2 ** torch.randint(3, (heads[1], widths[0]), generator=generator).to(device)
        scales = (torch.rand(pool.keys.shape[:3], generator=generator).to(device) / 100 for _ in range(2))
        parts = Int8(*scales, random_states(heads[1], widths[0]).float(), spread.float())
        pool = Pool(*((each * 40).clamp(-127, 127).to(torch.int8) for each in pool.paged), parts)

    seats = [[row for row, (group, _) in enumerate(rows) if group == number] for number in range(len(groups))]
    seats = torch.tensor([each + [-1] * (max(map(len, seats)) - len(each)) for each in seats])
    bounds = torch.tensor([[0, *fills] + [0] * (entries - len(fills)) for fills, _ in groups]).cumsum(1)
    starts, drawn = bounds[[group for group, _ in rows], -1], torch.tensor([n or 0 for _, n in rows])
    is_live = torch.tensor([n is not None for _, n in rows])
    own = torch.arange(len(rows))[:, None], own_pages, starts[:, None] + torch.arange(own_entries + 1) * page
    levels = [Segments(*(each.to(device) for each in level)) for level in ((seats, shared_pages, bounds), own)]
    places = own_pages[range(len(rows)), drawn // page] * page + drawn % page
    attention = kernel(torch.where(is_live, starts + drawn, -1).to(device), places.to(device), levels)
    stored = dequantized(pool) if int8 else [each.clone() for each in pool.paged]
    output = attention(query, key, value, pool, options)[0]
    newest = [each[0].transpose(0, 1) for each in (key, value)]
    if int8:  # Each new entry is the nearest one, and uses the whole range of the integers.
        given, newest = newest, [each[places // page, :, places % page] for each in dequantized(pool)]
        for exact, held, units, scales in zip(given, newest, (spread, 1), pool.int8, strict=False):
            assert ((exact - held).abs() / units <= 0.501 * scales[places // page, :, places % page, None]).all()
        assert all((each[places // page, :, places % page].abs().amax(-1) == 127).all() for each in pool[:2])

    expected = []
    for row, (group, drawn) in enumerate(rows):
        if drawn is not None:
            fills = list(zip(shared_pages[group], groups[group][0], strict=False))
            history = [
                [
                    *(states[number, :, :fill] for number, fill in fills),
                    states[own_pages[row]].transpose(0, 1).flatten(1, 2)[:, :drawn],
                    new[row, :, None],
                ]
                for states, new in zip(stored, newest, strict=True)
            ]
            expected.append(naive_attention(query[0, :, row, None], *(torch.cat(h, 1) for h in history), options))

    assert output.isfinite().all()
    return relative_error(flat([output[is_live.to(device)]]), flat(expected))


def reused(kernel):
    """Wrap `kernel` so that it always returns its first instance, which is how the layers of one pass share it."""
    instances = []

    def first(*arguments):
        instances.append(kernel(*arguments))
        return instances[0]

    return first


def prefill_error(kernel, sequences, layers, heads=(4, 2), widths=(16, 16), dtype=torch.float32, device="cpu", page=64):
    """Return the largest error of a prefill of `sequences` and an idle row, with one layer per entry of `layers`.

    A layer that borrows keys reads the previous layer's KV cache, and is given keys that it must not store.
    """
    generator, lengths = torch.Generator().manual_seed(0), [len(ids) for ids in sequences]
    entries, rows = max(lengths) // page + 1, torch.arange(sum(lengths)).split(lengths)
    pages = torch.randperm(len(sequences) * entries, generator=generator).view(-1, entries) + 1
    seats = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)
    seats = torch.cat([seats, torch.tensor([[sum(lengths)]] + [[-1]] * (len(sequences) - 1))], dim=1)
    level = seats, pages, (torch.arange(entries + 1) * page).expand(len(sequences), -1).contiguous()

    tokens = []
    for ids, own_pages in zip(sequences, pages.tolist(), strict=True):
        for token, run in groupby(range(len(ids)), ids.__getitem__):
            run = list(run)
            tokens += [(at, own_pages[at // page] * page + at % page, run[-1] if token < 0 else at) for at in run]
    positions, places, lasts = torch.tensor([*tokens, (-1, 0, 0)], device=device).T.contiguous()
    attention = kernel(positions, places, [Segments(*(each.to(device) for each in level))], lasts)

    def random_states(count, width):
        return torch.randn(1, len(positions), count, width, generator=generator).to(device, dtype).transpose(1, 2)

    errors = []
    for options in layers:
        query, *given = map(random_states, (*heads, heads[1]), (widths[0], *widths))
        if not options.borrows_keys:
            sizes = [(pages.numel() + 1, heads[1], page, width) for width in widths]
            pool, stored = Pool(*(torch.ones(size, dtype=dtype, device=device) for size in sizes)), given
        output = attention(query, *given, pool, options)[0]
        assert output.isfinite().all()
        expected = [
            naive_attention(*(each[0, :, own] for each in (query, *stored)), options, ids).transpose(0, 1)
            for ids, own in zip(sequences, rows, strict=True)
        ]
        errors.append(relative_error(flat([output[:-1]]), flat(expected)))
    return max(errors)
