"""Attention over a paged KV cache in Triton. It reads pages in place, and skips pages that no row attends to."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from umbel.kernels.attention import AttentionOptions, Sight
from umbel.kernels.kv_pool import Pool
from umbel.kernels.paged_plain import PagedAttention, Segments

_PROGRAMS = 512  # enough to occupy a GPU. With fewer segments, a segment's pages are split among several programs.
# Long rows are split further, into up to this many programs of at least this many pages, to even out the load.
_MAX_PROGRAMS, _PAGES_PER_PROGRAM = 2048, 16
_MAX_SPLITS = 8
_TILE_BYTES = 2**14  # the size of one query, key or value tile, chosen so that all three fit any GPU's shared memory


class _Reach(NamedTuple):
    """The first and last position that each row attends to, and each level's range of page table entries."""

    earliest: Tensor | None
    latest: Tensor
    spans: list[Tensor]


class TritonPagedAttention(PagedAttention):
    """Paged attention over one or two levels in three kernel launches, which store, attend and merge the splits."""

    def __init__(
        self, positions: Tensor, places: Tensor, levels: Sequence[Segments], lasts: Tensor | None = None
    ) -> None:
        super().__init__(positions, places, levels, lasts)
        self._reaches: dict[Sight, _Reach] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, pool: Pool, options: AttentionOptions) -> Tensor:
        query, key, value = (each[0] if each.stride(-1) == 1 else each[0].contiguous() for each in (query, key, value))
        (heads, rows, _), key_heads, value_width = query.shape, len(key), value.size(-1)
        sizes = constants(heads, pool)
        cache = pool.keys, pool.values, *(pool.int8 or [pool.keys] * 4)  # The kernels read those four only for int8.
        if not options.borrows_keys:
            strides = *key.stride()[:2], *value.stride()[:2]
            _store[rows, key_heads](key, value, *cache, self._places, *strides, INT8=bool(pool.int8), **sizes)

        if options.sight not in self._reaches:
            limits = self._earliest(options.sight), self._latest(options.sight)
            self._reaches[options.sight] = _Reach(*limits, [_span(level, *limits) for level in self._levels])
        earliest, latest, spans = self._reaches[options.sight]
        splits = [_splits(len(level.seats) * key_heads, level.pages.size(1)) for level in self._levels]
        parts = sum(splits)
        outputs = query.new_empty(rows, heads, parts, value_width, dtype=torch.float32)
        normalizers = query.new_empty(rows, heads, parts, dtype=torch.float32)
        # Both levels run in one launch. A program's tile of queries is sized for the level with the fewest.
        queries = [level.seats.size(1) * heads // key_heads for level in self._levels]
        tiles, described, programs = tile_sizes(min(queries), pool, query.itemsize), [], []
        for level, span, count, split in zip(self._levels, spans, queries, splits, strict=True):
            described.append((*level, span, level.seats.size(1), level.pages.size(1), split))
            programs.append(len(level.seats) * triton.cdiv(count, tiles["QUERIES"]) * split)
        _attend[sum(programs), key_heads](
            query, *cache, outputs, normalizers, latest if earliest is None else earliest, latest,
            *described[0], *described[-1], programs[0], parts,
            options.scale, options.softcap or 0.0, *query.stride()[:2],
            CAPS=bool(options.softcap), WINDOWED=earliest is not None, INT8=bool(pool.int8),
            **sizes, **tiles,
        )  # fmt: skip

        output = query.new_empty(1, rows, heads, value_width)
        most = _MAX_SPLITS * triton.next_power_of_2(len(splits))
        sinks = normalizers if options.sinks is None else options.sinks.contiguous()
        _merge[(rows * heads,)](
            outputs, normalizers, sinks, output, self._positions, parts,
            SINKS=options.sinks is not None, MOST=most, **sizes, num_warps=1,
        )  # fmt: skip
        return output


def _splits(programs: int, pages: int) -> int:
    """Return the number of programs among which each segment's `pages` are split."""
    splits = max(min(_PROGRAMS // programs, pages), min(_MAX_PROGRAMS // programs, pages // _PAGES_PER_PROGRAM))
    return min(max(splits, 1), _MAX_SPLITS)


def _span(level: Segments, earliest: Tensor | None, latest: Tensor) -> Tensor:
    """Return the `[start, stop)` range of page table entries that any active row attends to, as `[segments, 2]`."""
    rows = level.seats.clamp(min=0)
    seated = torch.where(level.seats >= 0, latest[rows], -1)
    starts, stops = level.bounds[:, :-1], level.bounds[:, 1:]
    last = ((starts <= seated.amax(1, keepdim=True)) & (starts < stops)).sum(1)
    if earliest is None:
        return torch.stack([torch.zeros_like(last), last], dim=1)
    horizon = torch.where(seated >= 0, earliest[rows], 2**30).amin(1, keepdim=True)
    return torch.stack([(stops <= horizon).sum(1), last], dim=1)


def constants(heads: int, pool: Pool) -> dict[str, int]:
    """Return the kernels' compile-time sizes. Each `…_BLOCK` is a width rounded up to a size that Triton accepts."""
    (_, key_heads, page, key_width), value_width = pool.keys.shape, pool.values.size(-1)
    return {
        "HEADS": heads,
        "KEY_HEADS": key_heads,
        "PAGE": page,
        "KEY_WIDTH": key_width,
        "VALUE_WIDTH": value_width,
        "KEY_BLOCK": _rounded(key_width),
        "VALUE_BLOCK": _rounded(value_width),
    }


def tile_sizes(queries: int, pool: Pool, itemsize: int) -> dict[str, int]:
    """Return how many of a segment's `queries` and of a page's keys a program takes at a time, and its warps."""
    width = _rounded(max(pool.keys.size(-1), pool.values.size(-1)))
    most = min(max(_TILE_BYTES // (width * itemsize), 16), 64)
    queries = min(_rounded(queries), most)
    # Converting int8 is the bottleneck of a decoding step. On an H100, fewer warps make it a third faster.
    warps, stages = (2, 3) if pool.int8 and queries * width <= 2048 else (4, 2)
    return {"QUERIES": queries, "KEYS": min(pool.keys.size(2), most), "num_warps": warps, "num_stages": stages}


def _rounded(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)


# fmt: off
@triton.jit
def _store(
    key: tl.tensor, value: tl.tensor, keys: tl.tensor, values: tl.tensor,
    key_scales: tl.tensor, value_scales: tl.tensor, centers: tl.tensor, spreads: tl.tensor, places: tl.tensor,
    key_head_stride: tl.tensor, key_row_stride: tl.tensor, value_head_stride: tl.tensor, value_row_stride: tl.tensor,
    INT8: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, PAGE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
) -> None:
    row, head = tl.program_id(0), tl.program_id(1)
    k, v = tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    place = tl.load(places + row)
    slot = (place // PAGE * KEY_HEADS + head) * PAGE + place % PAGE
    own_key = tl.load(key + head * key_head_stride + row * key_row_stride + k, mask=k < KEY_WIDTH, other=0.0)
    own_value = tl.load(value + head * value_head_stride + row * value_row_stride + v, mask=v < VALUE_WIDTH, other=0.0)
    if INT8:  # as in `Pool.entries`
        center = tl.load(centers + head * KEY_WIDTH + k, mask=k < KEY_WIDTH, other=0.0)
        spread = tl.load(spreads + head * KEY_WIDTH + k, mask=k < KEY_WIDTH, other=1.0)
        wide_key, wide_value = (own_key.to(tl.float32) - center) / spread, own_value.to(tl.float32)
        key_scale = tl.maximum(tl.max(tl.abs(wide_key), 0) / 127, 1e-30)
        value_scale = tl.maximum(tl.max(tl.abs(wide_value), 0) / 127, 1e-30)
        tl.store(key_scales + slot, key_scale)
        tl.store(value_scales + slot, value_scale)
        own_key = tl.floor(wide_key / key_scale + 0.5).to(tl.int8)
        own_value = tl.floor(wide_value / value_scale + 0.5).to(tl.int8)
    tl.store(keys + slot * KEY_WIDTH + k, own_key, mask=k < KEY_WIDTH)
    tl.store(values + slot * VALUE_WIDTH + v, own_value, mask=v < VALUE_WIDTH)


@triton.jit(do_not_specialize=[
    "seat_count", "entries", "splits", "second_seat_count", "second_entries", "second_splits", "second_start", "parts"
])
def _attend(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor,
    key_scales: tl.tensor, value_scales: tl.tensor, centers: tl.tensor, spreads: tl.tensor,
    outputs: tl.tensor, normalizers: tl.tensor, earliest: tl.tensor, latest: tl.tensor,
    seats: tl.tensor, pages: tl.tensor, bounds: tl.tensor, spans: tl.tensor,
    seat_count: tl.tensor, entries: tl.tensor, splits: tl.tensor,
    second_seats: tl.tensor, second_pages: tl.tensor, second_bounds: tl.tensor, second_spans: tl.tensor,
    second_seat_count: tl.tensor, second_entries: tl.tensor, second_splits: tl.tensor,
    second_start: tl.tensor, parts: tl.tensor,
    scale: tl.tensor, cap: tl.tensor, head_stride: tl.tensor, row_stride: tl.tensor,
    CAPS: tl.constexpr, WINDOWED: tl.constexpr, INT8: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, PAGE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:
    """Attend from one tile of a segment's queries for one key head to every `splits`-th tile of the segment's keys."""
    GROUP: tl.constexpr = HEADS // KEY_HEADS
    TILES: tl.constexpr = PAGE // KEYS
    program, key_head = tl.program_id(0), tl.program_id(1)
    first_part = tl.where(program >= second_start, splits, 0)
    if program >= second_start:
        program, seats, pages = program - second_start, second_seats, second_pages
        bounds, spans = second_bounds, second_spans
        seat_count, entries, splits = second_seat_count, second_entries, second_splits
    query_tiles = tl.cdiv(seat_count * GROUP, QUERIES)
    segment, split = program // query_tiles // splits, program // query_tiles % splits
    m = program % query_tiles * QUERIES + tl.arange(0, QUERIES)
    n, k, v = tl.arange(0, KEYS), tl.arange(0, KEY_BLOCK), tl.arange(0, VALUE_BLOCK)
    is_key, is_value = (k < KEY_WIDTH)[None, :], (v < VALUE_WIDTH)[None, :]

    seat, head = m // GROUP, key_head * GROUP + m % GROUP
    row = tl.load(seats + segment * seat_count + seat, mask=seat < seat_count, other=-1)
    last_seen = tl.load(latest + row, mask=row >= 0, other=-1).to(tl.int32)
    is_live, furthest = last_seen >= 0, tl.max(last_seen, 0)
    if WINDOWED:
        first_seen = tl.load(earliest + row, mask=row >= 0, other=0).to(tl.int32)
    starts = query + (head * head_stride + row * row_stride)[:, None]
    queries = tl.load(starts + k[None, :], mask=is_live[:, None] & is_key, other=0.0)
    if INT8:
        channels = key_head * KEY_WIDTH + k[None, :]
        offsets = tl.sum(queries.to(tl.float32) * tl.load(centers + channels, mask=is_key, other=0.0), 1)
        queries = (queries.to(tl.float32) * tl.load(spreads + channels, mask=is_key, other=1.0)).to(queries.dtype)

    peak = tl.full([QUERIES], -1e30, tl.float32)
    mass, total = tl.zeros([QUERIES], tl.float32), tl.zeros([QUERIES, VALUE_BLOCK], tl.float32)
    first = tl.load(spans + segment * 2).to(tl.int32)
    last = tl.where(furthest >= 0, tl.load(spans + segment * 2 + 1).to(tl.int32), 0)
    for tile in range(first * TILES + split, last * TILES, splits):
        entry, offset = tile // TILES, tile % TILES * KEYS
        page = tl.load(pages + segment * entries + entry)
        held = tl.load(bounds + segment * (entries + 1) + entry).to(tl.int32) + offset + n
        is_held = (held < tl.load(bounds + segment * (entries + 1) + entry + 1).to(tl.int32)) & (held <= furthest)
        start = (page * KEY_HEADS + key_head) * PAGE + offset
        is_read = n[:, None] >= 0 if INT8 else is_held[:, None]  # Any integers are finite, and a mask costs time.
        tile_keys = tl.load(keys + start * KEY_WIDTH + (n[:, None] * KEY_WIDTH + k), mask=is_read & is_key, other=0.0)
        tile_values = tl.load(
            values + start * VALUE_WIDTH + (n[:, None] * VALUE_WIDTH + v), mask=is_read & is_value, other=0.0
        )

        # Integers up to 127 are exact in every compute dtype, so the scales are applied outside the matrix products.
        scores = tl.dot(queries, tl.trans(tile_keys.to(queries.dtype)), input_precision="ieee")
        if INT8:
            scores = scores * tl.load(key_scales + start + n, mask=is_held, other=0.0)[None, :] + offsets[:, None]
        scores = scores * scale
        if CAPS:
            scores = (2 * tl.sigmoid(2 * scores / cap) - 1) * cap
        is_seen = is_held[None, :] & (held[None, :] <= last_seen[:, None])
        if WINDOWED:
            is_seen = is_seen & (held[None, :] >= first_seen[:, None])
        scores = tl.where(is_seen, scores, -1e30)
        higher = tl.maximum(peak, tl.max(scores, 1))
        terms, rescale = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
        mass, peak = mass * rescale + tl.sum(terms, 1), higher
        largest = 1.0
        if INT8:  # The scales are relative to the largest, or small terms would underflow in fp16.
            scales = tl.load(value_scales + start + n, mask=is_held, other=1e-30)
            largest = tl.maximum(tl.max(scales, 0), 1e-30)
            terms = terms * (scales / largest)[None, :]
        weighted = tl.dot(terms.to(queries.dtype), tile_values.to(queries.dtype), input_precision="ieee")
        total = total * rescale[:, None] + (weighted * largest if INT8 else weighted)

    mass = tl.maximum(mass, 1e-30)
    part = (row * HEADS + head) * parts + first_part + split
    tl.store(normalizers + part, peak + tl.log(mass), mask=is_live)
    targets = outputs + part[:, None] * VALUE_WIDTH + v[None, :]
    tl.store(targets, total / mass[:, None], mask=is_live[:, None] & is_value)


@triton.jit(do_not_specialize=["parts"])
def _merge(
    outputs: tl.tensor, normalizers: tl.tensor, sinks: tl.tensor, output: tl.tensor, positions: tl.tensor,
    parts: tl.tensor, SINKS: tl.constexpr, MOST: tl.constexpr,
    HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, PAGE: tl.constexpr,
    KEY_WIDTH: tl.constexpr, VALUE_WIDTH: tl.constexpr, KEY_BLOCK: tl.constexpr, VALUE_BLOCK: tl.constexpr,
) -> None:
    query, p, v = tl.program_id(0).to(tl.int64), tl.arange(0, MOST), tl.arange(0, VALUE_BLOCK)
    is_written = p < tl.where(tl.load(positions + query // HEADS) >= 0, parts, 0)
    normalizer = tl.load(normalizers + query * parts + p, mask=is_written, other=-1e30)
    peak, sink_weight = tl.max(normalizer, 0), 0.0
    if SINKS:
        sink = tl.load(sinks + query % HEADS).to(tl.float32)
        peak = tl.maximum(peak, sink)
        sink_weight = tl.exp(sink - peak)
    weights = tl.exp(normalizer - peak)
    sources = outputs + (query * parts + p)[:, None] * VALUE_WIDTH + v[None, :]
    partial = tl.load(sources, mask=is_written[:, None] & (v < VALUE_WIDTH)[None, :], other=0.0)
    merged = tl.sum(partial * weights[:, None], 0) / (tl.sum(weights, 0) + sink_weight)
    tl.store(output + query * VALUE_WIDTH + v, merged, mask=v < VALUE_WIDTH)
# fmt: on
