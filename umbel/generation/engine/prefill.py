"""Computing what the cache lacks of new rows, in passes of bounded size, and drawing their next tokens."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from umbel.generation.engine.choice import Chooser
from umbel.generation.engine.limits import Limits
from umbel.generation.engine.pages import BLANK
from umbel.generation.engine.runner import Feed, Runner, Slots
from umbel.generation.engine.scheduler import Prefill
from umbel.generation.engine.tables import chain_tables, padded
from umbel.kernels.paged_plain import Segments
from umbel.kernels.recurrent_slots import Pieces
from umbel.modeling.images import ImageReader, position_ids, require_reader
from umbel.tree import Integers, image_ends
from umbel.utils.tensors import index_tensor

_SEGMENT_TOKENS = 64


class _Piece(NamedTuple):
    """Consecutive positions of one prefill."""

    prefill: Prefill
    positions: range

    @property
    def is_last(self) -> bool:
        return self.positions.stop == len(self.prefill.ids)

    @property
    def source(self) -> int:
        return self.prefill.source if self.positions.start == self.prefill.start else self.prefill.target

    def segments(self) -> list["_Piece"]:
        """Each reads its pages together."""
        starts = range(0, len(self.positions), _SEGMENT_TOKENS)
        return [_Piece(self.prefill, self.positions[start : start + _SEGMENT_TOKENS]) for start in starts]


def run_prefills(prefills: Sequence[Prefill], runner: Runner, chooser: Chooser, limits: Limits) -> None:
    """A layer stores all its keys before it attends, so a prompt may read pages that the same pass fills."""
    for pieces in _passes(prefills, limits.prefill):
        logits = _compute(pieces, runner, limits)
        ended = [piece.prefill for piece in pieces if piece.is_last]
        takers = [(number, row) for number, prefill in enumerate(ended) for row in prefill.rows]
        for start in range(0, len(takers), limits.rows):
            numbers, rows = zip(*takers[start : start + limits.rows], strict=True)
            uniform = torch.from_numpy(np.concatenate([row.uniform(1) for row in rows]))
            uniform = uniform.to(runner.device, non_blocking=True)
            tokens, logprobs = chooser(logits[index_tensor(numbers, runner.device)], uniform, chooser.seen(rows))
            for row, token, logprob in zip(rows, tokens.tolist(), logprobs.tolist(), strict=True):
                row.extend([token], [logprob], chooser.sampling.stop_ids)


def _passes(prefills: Sequence[Prefill], most: int) -> Iterator[list[_Piece]]:
    """Of equal size, so that none is left with a few tokens. One may run over, to hold an image whole."""
    total = sum(len(prefill.ids) - prefill.start for prefill in prefills)
    room = size = -(-total // -(-total // most))
    pieces: list[_Piece] = []
    for prefill in prefills:
        start = prefill.start
        while start < len(prefill.ids):
            awaits_state = prefill.source != BLANK and any(prefill.source == each.prefill.target for each in pieces)
            if room <= 0 or awaits_state:
                yield pieces
                pieces, room = [], size
            stop = min(start + room, len(prefill.ids))
            stop = next((span.stop for span in prefill.images if span.start < stop < span.stop), stop)
            pieces.append(_Piece(prefill, range(start, stop)))
            room, start = room - (stop - start), stop
    yield pieces


def _compute(pieces: list[_Piece], runner: Runner, limits: Limits) -> Tensor:
    """The logits after each prefill that ends here."""
    segments = [segment for piece in pieces for segment in piece.segments()]
    chains = [segment.prefill.chain for segment in segments]
    pages, bounds = chain_tables(chains, (len(segments), max(map(len, chains))))
    rows = [range(*span) for span in pairwise([0, *accumulate(len(each.positions) for each in segments)])]
    tokens, positions, places = [], [], []
    for (prefill, span), numbers, starts in zip(segments, pages, bounds, strict=True):
        tokens.append(prefill.ids[span.start : span.stop])
        positions.append(np.arange(span.start, span.stop))
        entries = np.searchsorted(starts, positions[-1], side="right") - 1
        places.append(numbers[entries] * limits.page + positions[-1] - starts[entries])

    def sent(values: ArrayLike) -> Tensor:
        return index_tensor(values, runner.device)

    level = Segments(sent(padded(rows, (len(rows), max(map(len, rows))), -1)), sent(pages), sent(bounds))
    row_ids, row_positions = np.concatenate(tokens), np.concatenate(positions)
    feed = Feed(sent(row_ids), sent(row_positions), sent(np.concatenate(places)), [level])
    if limits.states:
        sources, targets = sent([(piece.source, piece.prefill.target) for piece in pieces]).T.contiguous()
        lengths = [len(piece.positions) for piece in pieces]
        feed = feed._replace(slots=Slots(Pieces(lengths, runner.device), sources, targets))
    if any(piece.prefill.images for piece in pieces):
        feed = _with_images(feed, pieces, row_ids, row_positions, require_reader(runner.reader))
    return runner.logits(feed, sent([span[-1] for span, each in zip(rows, segments, strict=True) if each.is_last]))


def _with_images(feed: Feed, pieces: list[_Piece], keys: Integers, positions: Integers, reader: ImageReader) -> Feed:
    device = feed.tokens.device
    own = [reader.positions(each.ids, each.images)[:, span.start : span.stop] for each, span in pieces]
    rotary = np.concatenate([np.broadcast_to(each, (max(map(len, own)), each.shape[1])) for each in own], axis=1)
    return feed._replace(
        tokens=index_tensor(reader.ids(keys), device),
        position_ids=position_ids(rotary, device),
        images=[image for prefill, span in pieces for image in prefill.images if image.start in span],
        lasts=index_tensor(positions[image_ends(keys, positions)], device),
    )
